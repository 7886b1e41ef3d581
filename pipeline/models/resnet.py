"""ResNet, named as timm's and torchvision's checkpoints are."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

STAGE_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        inner = outputs // 4
        widths = (inputs, inner, inner, outputs) if bottleneck else (inputs, outputs, outputs)
        shapes = ((1, 1), (3, stride), (1, 1)) if bottleneck else ((3, stride), (3, 1))
        self.depth = len(shapes)
        for at, (pair, shape) in enumerate(zip(pairwise(widths), shapes, strict=True), 1):
            self.add_module(f"conv{at}", conv(*pair, *shape))
            self.add_module(f"bn{at}", nn.BatchNorm2d(pair[1]))
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or inputs != outputs:
            shortcut = conv(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for at in range(1, self.depth + 1):
            y = getattr(self, f"conv{at}")(F.relu(y) if at > 1 else y)
            y = getattr(self, f"bn{at}")(y)
        return F.relu(y + self.downsample(x))


class Backbone(nn.Module):
    def __init__(self, depth: int, stages: int = 4) -> None:
        super().__init__()
        bottleneck = depth >= 50
        self.widths = [(256 if bottleneck else 64) << stage for stage in range(stages)]
        self.conv1, self.bn1 = conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        for stage, (inputs, width) in enumerate(pairwise([64, *self.widths])):
            blocks = [ResidualBlock(inputs, width, 2 if stage else 1, bottleneck)]
            for _ in range(STAGE_BLOCKS[depth][stage] - 1):
                blocks.append(ResidualBlock(width, width, 1, bottleneck))
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))

    def levels(self, images: Tensor) -> list[Tensor]:
        """Each stage's map, from stride 4."""
        maps = [F.max_pool2d(F.relu(self.bn1(self.conv1(images))), 3, 2, 1)]
        for stage in range(len(self.widths)):
            maps.append(getattr(self, f"layer{stage + 1}")(maps[-1]))
        return maps[1:]


class ResNet(Backbone):
    def __init__(self, depth: int, classes: int) -> None:
        super().__init__(depth)
        self.fc = nn.Linear(self.widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(F.adaptive_avg_pool2d(self.levels(images)[-1], 1).flatten(1))
