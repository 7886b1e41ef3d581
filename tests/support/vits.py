"""Small plain ViTs, in the forms that timm and transformers export."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.networks import SIZE

WIDTH, HEADS, PATCH = 64, 2, 16


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class VitBlock(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.n1, self.n2 = style, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.scales = nn.Parameter(torch.ones(2, WIDTH))
        self.act = tanh_gelu if "tanh" in style else F.relu if "relu" in style else F.gelu

    def attend(self, x):
        known = x[:, ::2] if "reduced" in self.style else x
        made = self.q(x), self.k(known), self.v(known)
        q, k, v = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in made)
        mask = None
        if "mask" in self.style:
            mask = torch.ones(1, 1, x.shape[1], x.shape[1], dtype=torch.bool)
            mask = mask.tril() if "causal" in self.style else mask.expand(x.shape[0], -1, -1, -1)
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    def forward(self, x):
        first, second = self.scales if "layerscale" in self.style else (None, None)
        y = self.attend(self.n1(x))
        x = x + (y if first is None else y * first)
        if "sequence-first" in self.style:
            x = x.transpose(0, 1)
            return (x + self.down(self.act(self.up(self.n2(x))))).transpose(0, 1)
        y = self.down(self.act(self.up(self.n2(x))))
        return x + (y if second is None else y * second)


class Vit(nn.Module):
    """`style` holds any of the words that are looked for here and in its blocks."""

    def __init__(self, style=""):
        super().__init__()
        self.style, lead = style, 2 if "distilled" in style else 1
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.tokens = nn.ParameterList(torch.zeros(1, 1, WIDTH) for _ in range(lead))
        placed = SIZE[0] * SIZE[1] // PATCH**2 + (0 if "unplaced" in style else lead)
        self.positions = nn.Parameter(torch.zeros(1, placed, WIDTH))
        self.blocks = nn.Sequential(VitBlock(style), VitBlock(style))
        self.norm, self.head, self.second = (
            nn.LayerNorm(WIDTH),
            *(nn.Linear(WIDTH, 10) for _ in "ab"),
        )

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2)
        tokens = [each.expand(x.shape[0], -1, -1) for each in self.tokens]
        if "unplaced" in self.style:  # as DeiT III, whose class token has no position
            x = self.blocks(torch.cat([*tokens, x + self.positions], 1))
        else:
            x = self.blocks(torch.cat([*tokens, x], 1) + self.positions)
        if "mean-norm" in self.style:
            return self.head(self.norm(x[:, -5 if "last" in self.style else 1 :].mean(1)))
        x = self.norm(x)
        if "distilled" in self.style:
            return (self.head(x[:, 0]) + self.second(x[:, 1])) / 2
        if "norm-mean" in self.style:
            return self.head(x[:, 1:].mean(1))
        return self.head(x[:, -1 if "last" in self.style else 0])
