"""CeiT (Yuan et al., arXiv 2103.11816), named as its released checkpoints are."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokenrt.types import Size

DEPTH = 12
HEAD_WIDTH = 64
PATCH = 16


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


class ImageToTokens(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            OrderedDict(
                conv=nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False),
                bn=nn.BatchNorm2d(64),
                pool=nn.MaxPool2d(3, stride=2, padding=1),
            )
        )
        self.proj = nn.Conv2d(64, width, 4, stride=4)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(self.backbone(images)).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def split_heads(self, x: Tensor, query_tokens: slice | None) -> list[Tensor]:
        """Queries, keys and values, as (batch, tokens, heads, head)."""
        if query_tokens is None:
            parts = self.qkv(x).split(self.width, -1)
        else:
            weights, biases = self.qkv.weight.split(self.width), self.qkv.bias.split(self.width)
            parts = map(F.linear, (x[:, query_tokens], x, x), weights, biases)
        heads = (self.width // HEAD_WIDTH, HEAD_WIDTH)
        return [part.reshape(*part.shape[:2], *heads) for part in parts]

    def forward(self, x: Tensor, query_tokens: slice | None = None) -> Tensor:
        """`x` is (batch, tokens, width). If `query_tokens` is given, only they make queries."""
        query, key, value = self.split_heads(x, query_tokens)
        logits = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * HEAD_WIDTH**-0.5
        return self.proj((logits.softmax(-1) @ value.transpose(1, 2)).transpose(1, 2).flatten(2))


class LeFF(nn.Module):
    def __init__(self, width: int, grid: Size) -> None:
        super().__init__()
        self.grid = grid
        hidden = 4 * width
        self.conv1, self.bn1 = nn.Conv2d(width, hidden, 1), nn.BatchNorm2d(hidden)
        self.conv2 = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.bn2 = nn.BatchNorm2d(hidden)
        self.conv3, self.bn3 = nn.Conv2d(hidden, width, 1), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        patches = x[:, 1:].reshape(-1, *self.grid, self.conv1.in_channels).permute(0, 3, 1, 2)
        patches = F.gelu(self.bn1(self.conv1(patches)))
        patches = F.gelu(self.bn2(self.conv2(patches)))
        patches = self.bn3(self.conv3(patches))
        return torch.cat([x[:, :1], patches.flatten(2).transpose(1, 2)], 1)


class Block(nn.Module):
    def __init__(self, width: int, grid: Size, last: bool) -> None:
        super().__init__()
        self.last = last
        self.norm1, self.attn = layer_norm(width), Attention(width)
        self.norm2, self.leff = layer_norm(width), LeFF(width, grid)

    def forward(self, x: Tensor) -> Tensor:
        if self.last:  # nothing reads its patch tokens
            x = x[:, :1] + self.attn(self.norm1(x), slice(0, 1))
            return x + self.norm2(x)
        x = x + self.attn(self.norm1(x))
        return x + self.leff(self.norm2(x))


class LayerwiseClassAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2 = layer_norm(width), Attention(width), layer_norm(width)
        self.feedforward = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width)
            )
        )

    def forward(self, class_tokens: Tensor) -> Tensor:
        last = slice(DEPTH - 1, DEPTH)
        x = class_tokens[:, last] + self.attn(self.norm1(class_tokens), last)
        return x + self.feedforward(self.norm2(x))


class CeiT(nn.Module):
    def __init__(self, width: int, classes: int, size: Size) -> None:
        super().__init__()
        grid = (size[0] // PATCH, size[1] // PATCH)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + grid[0] * grid[1], width))
        self.pos_layer_embed = nn.Parameter(torch.zeros(1, DEPTH, width))
        self.i2t = ImageToTokens(width)
        self.blocks = nn.ModuleList(Block(width, grid, at == DEPTH - 1) for at in range(DEPTH))
        self.lca = LayerwiseClassAttention(width)
        self.norm = layer_norm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.i2t(images)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1) + self.pos_embed
        class_tokens = []
        for block in self.blocks:
            x = block(x)
            class_tokens.append(x[:, :1])
        x = self.lca(torch.cat(class_tokens, 1) + self.pos_layer_embed)
        return self.head(self.norm(x).flatten(1))


def resize_positions(embedding: Tensor, old_size: Size, new_size: Size) -> Tensor:
    """A position embedding for another input size."""
    if old_size == new_size:
        return embedding
    old, new = ([side // PATCH for side in size] for size in (old_size, new_size))
    grid = embedding[:, 1:].transpose(1, 2).unflatten(2, old)
    grid = F.interpolate(grid, new, mode="bicubic")
    return torch.cat([embedding[:, :1], grid.flatten(2).transpose(1, 2)], 1)
