"""Visual Transformers (Wu et al., arXiv 2006.03677).

Maps are (batch, channels, height, width), tokens (batch, tokens, channels).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokenrt.pipeline.models.resnet import STAGE_BLOCKS, Backbone, conv


def pool(features: Tensor, logits: Tensor) -> Tensor:
    """Tokens, from (batch, tokens, HW) logits."""
    return logits.softmax(-1) @ features.flatten(2).transpose(1, 2)


class FilterTokenizer(nn.Module):
    def __init__(self, channels: int, tokens: int) -> None:
        super().__init__()
        self.filters = conv(channels, tokens, 1)

    def forward(self, features: Tensor) -> Tensor:
        return pool(features, self.filters(features).flatten(2))


class RecurrentTokenizer(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.filters = nn.Linear(channels, channels, bias=False)
        self.scale = channels**-0.5

    def forward(self, features: Tensor, tokens: Tensor) -> Tensor:
        return pool(features, self.filters(self.norm(tokens)) @ features.flatten(2) * self.scale)


class TokenTransformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)
        self.query = nn.Linear(width, width, bias=False)
        self.fc1, self.fc2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.scale = width**-0.5

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm1(tokens)
        logits = self.key(tokens) @ self.query(tokens).transpose(1, 2) * self.scale
        tokens = self.norm2(tokens + logits.softmax(-1) @ tokens)
        return tokens + self.fc2(F.relu(self.fc1(tokens)))


class Projector(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.query = conv(channels, channels, 1)
        self.key = nn.Linear(width, channels, bias=False)
        # The update starts small, so that pretrained features survive the first steps.
        self.value = nn.Linear(width, channels)
        nn.init.normal_(self.value.weight, std=0.1 * width**-0.5)
        self.scale = channels**-0.5

    def forward(self, features: Tensor, tokens: Tensor) -> Tensor:
        logits = self.query(features).flatten(2).transpose(1, 2) @ self.key(tokens).transpose(1, 2)
        update = (logits * self.scale).softmax(-1) @ self.value(tokens)
        return features + update.transpose(1, 2).reshape(features.shape)


class VTResNet(Backbone):
    TOKENS = 16

    def __init__(self, depth: int, classes: int) -> None:
        super().__init__(depth, stages=3)
        width, modules = self.widths[-1], STAGE_BLOCKS[depth][-1]
        self.tokenizer = FilterTokenizer(width, self.TOKENS)
        self.transformers = nn.ModuleList(TokenTransformer(width) for _ in range(modules))
        # The head reads tokens, so the last module needs no projector.
        self.projectors = nn.ModuleList(Projector(width, width) for _ in range(modules - 1))
        self.retokenizers = nn.ModuleList(RecurrentTokenizer(width) for _ in range(modules - 1))
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.levels(images)[-1]
        tokens = self.transformers[0](self.tokenizer(features))
        for at, projector in enumerate(self.projectors):
            features = projector(features, tokens)
            tokens = self.transformers[at + 1](self.retokenizers[at](features, tokens))
        return self.head(tokens.mean(1))


class TokenNeck(nn.Module):
    """Replaces an FPN's convolutions: one transformer mixes the tokens of all the levels."""

    TOKENS = 8

    def __init__(self, levels: list[int], width: int) -> None:
        super().__init__()
        self.tokenizers = nn.ModuleList(FilterTokenizer(level, self.TOKENS) for level in levels)
        self.widen = nn.ModuleList(nn.Linear(level, width) for level in levels)
        self.transformer = TokenTransformer(width)
        self.projectors = nn.ModuleList(Projector(level, width) for level in levels)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        tokens = [self.widen[at](self.tokenizers[at](level)) for at, level in enumerate(maps)]
        mixed = self.transformer(torch.cat(tokens, 1)).split(self.TOKENS, 1)
        return [self.projectors[at](level, mixed[at]) for at, level in enumerate(maps)]


class PyramidHead(nn.Module):
    """Sums the levels from the top down, with a 3x3 convolution at strides 8 and 4."""

    def __init__(self, levels: list[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Sequential(conv(level, width, 1), nn.BatchNorm2d(width)) for level in levels
        )
        self.smooth = nn.ModuleList(
            nn.Sequential(conv(width, width, 3), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(2)
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = self.laterals[-1](maps[-1])
        for at in reversed(range(len(maps) - 1)):
            x = self.laterals[at](maps[at]) + F.interpolate(x, scale_factor=2, mode="bilinear")
            x = F.relu(x)
            if at < len(self.smooth):
                x = self.smooth[at](x)
        return x


class VTFPN(Backbone):
    """Gives logits at a quarter of the input's size."""

    def __init__(self, depth: int, classes: int) -> None:
        super().__init__(depth)
        token_width, head_width = (256, 64) if depth == 18 else (1024, 128)
        self.neck = TokenNeck(self.widths, token_width)
        self.pyramid = PyramidHead(self.widths, head_width)
        self.head = nn.Conv2d(head_width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pyramid(self.neck(self.levels(images))))
