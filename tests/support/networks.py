"""Small networks as other people write them. They share no code with `pipeline.models`."""

import math
import warnings

import cv2
import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional as F

import tokenrt
from tokenrt.bundle.probe import probe_images
from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD

SIZE = (48, 80)


class SpelledNorm(nn.LayerNorm):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.weight * ((x - mean) / torch.sqrt(variance + self.eps)) + self.bias


def spelled_gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


class Block(nn.Module):
    def __init__(self, style, width=32, grid=(3, 5)):
        super().__init__()
        self.style, self.grid, hidden = style, grid, 2 * width
        norm = SpelledNorm if "spelled" in style else nn.LayerNorm
        self.n1, self.n2 = norm(width), norm(width)
        self.to_qkv, self.out = (
            nn.Linear(width, 3 * width, bias="sdpa" in style),
            nn.Linear(width, width),
        )
        if "linear" in style:
            self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
            self.b1, self.b3 = nn.BatchNorm1d(hidden), nn.BatchNorm1d(width)
        else:
            self.up, self.down = (
                nn.Conv2d(width, hidden, 1),
                nn.Conv2d(hidden, width, 1, bias=False),
            )
            self.b1, self.b3 = nn.BatchNorm2d(hidden), nn.BatchNorm2d(width)
        side = 5 if "5x5" in style else 3
        self.local = nn.Conv2d(hidden, hidden, side, padding=side // 2, groups=hidden)
        self.b2 = nn.BatchNorm2d(hidden)
        self.act = spelled_gelu if "spelled" in style else F.relu if "relu" in style else F.gelu

    def attend(self, x):
        b, n, c = x.shape
        if "einsum" in self.style:
            q, k, v = (t.reshape(b, n, 2, -1).transpose(1, 2) for t in self.to_qkv(x).chunk(3, -1))
            shares = (torch.einsum("bhid,bhjd->bhij", q, k) / 4).softmax(-1)
            y = torch.einsum("bhij,bhjd->bhid", shares, v)
        else:
            q, k, v = self.to_qkv(x).reshape(b, n, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
            if "sdpa" in self.style:
                y = F.scaled_dot_product_attention(q, k, v)
            else:
                y = (q * 0.25 @ k.transpose(-2, -1)).softmax(-1) @ v
        return self.out(y.transpose(1, 2).reshape(b, n, c))

    def forward(self, x):
        x = x + self.attend(self.n1(x))
        token, y = torch.split(self.n2(x), [1, x.shape[1] - 1], 1)
        if "linear" in self.style:
            y = self.act(self.b1(self.up(y).transpose(1, 2))).unflatten(2, self.grid)
            inner = self.act(self.b2(self.local(y)))
            y = self.b3(self.down(inner.flatten(2).transpose(1, 2)).transpose(1, 2))
        else:
            y = y.transpose(1, 2).reshape(x.shape[0], -1, *self.grid)
            y = y.transpose(2, 3) if "columns" in self.style else y
            inner = self.act(self.b2(self.local(self.act(self.b1(self.up(y))))))
            y = self.b3(self.down(inner)).flatten(2)
        y = (self.act(y) if "last" in self.style else y).transpose(1, 2)
        x = x + torch.cat([token, y], 1)
        return x + inner.mean((1, 2, 3))[:, None, None] if "tapped" in self.style else x


class Ceit(nn.Module):
    def __init__(self, style="", depth=2):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.Conv2d(16, 32, 4, 4)
        )
        self.token = nn.Parameter(torch.randn(1, 1, 32))
        self.blocks = nn.Sequential(*(Block(style) for _ in range(depth)))
        self.head = nn.Linear(32, 6)

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        x = self.blocks(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))
        return self.head(x.mean(1) + x[:, 0])


class Tapped(Ceit):
    """Its head also reads what the first block makes."""

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        x = self.blocks[0](torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))
        return self.head(x.sigmoid().mean(1) + self.blocks[1](x)[:, 0])


class Vt(nn.Module):
    """A segmenter with a filter tokenizer, a recurrent one, and two projectors."""

    def __init__(self, style=""):
        super().__init__()
        self.style, tokens = style, 24 if "many" in style else 8
        self.stem = nn.Conv2d(3, 32, 4, 4)
        self.res = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
        )
        self.w_a = nn.Linear(32, tokens)
        self.raw = nn.Parameter(torch.randn(32, tokens) / 4)
        self.w_tr, self.k, self.q, self.w_q, self.w_k = (nn.Linear(32, 32) for _ in range(5))
        self.head = nn.Conv2d(32, 4, 1)

    def project(self, x, t):
        if "einsum" in self.style:
            shares = torch.einsum("bnc,blc->bnl", self.w_q(x), self.w_k(t)).softmax(2)
            return x + torch.einsum("bnl,blc->bnc", shares, t)
        return x + torch.bmm((self.w_q(x) @ self.w_k(t).transpose(1, 2) / 5).softmax(-1), t)

    def forward(self, image):
        x = F.relu(self.stem(image))
        features = F.relu(x + self.res(x))
        x = features.flatten(2).transpose(1, 2)
        if "einsum" in self.style:
            t = torch.einsum("bnl,bnc->blc", torch.einsum("bnc,cl->bnl", x, self.raw).softmax(1), x)
        else:
            t = self.w_a(x).softmax(1).transpose(1, 2) @ x
        t = t + (self.k(t) @ self.q(t).transpose(1, 2)).softmax(-1) @ t
        x = self.project(x, t)
        t = (x @ self.w_tr(t).transpose(1, 2) * 0.2).softmax(1).transpose(1, 2) @ x
        x = self.project(x, t).transpose(1, 2).reshape(features.shape)
        return F.interpolate(self.head(x), size=image.shape[2:], mode="bilinear")


class SmallResNet(nn.Module):
    """A segmenter that has a kernel for every layer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block, self.head = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 5, 1, bias=False)

    def forward(self, image):
        x = self.stem(image)
        return self.head(F.relu(x + self.block(x)))


def seeded(network, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            is_gain = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            spread = 0.1 if tensor.ndim == 1 else tensor[0].numel() ** -0.5
            tensor.copy_(1 + 0.2 * noise.tanh() if is_gain else spread * noise)
    return network.eval()


def export(network, path, opset=17, dynamo=False, dynamic=True, fold=True, size=SIZE):
    if dynamo:
        axes = {"dynamic_shapes": ({0: "n"},) if dynamic else None, "verbose": False}
    else:
        axes = {"dynamic_axes": {"in": {0: "n"}} if dynamic else None, "do_constant_folding": fold}
    example = (torch.zeros(1 + dynamic, 3, *size),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, example, path, input_names=["in"], opset_version=opset, dynamo=dynamo, **axes
        )
    model = onnx.load(path, load_external_data=False)
    onnx.helper.set_model_props(model, {"mean": str(IMAGENET_MEAN), "std": str(IMAGENET_STD)})
    onnx.save(model, path)
    return path


def write_network(name, path):
    return export(seeded({"ceit": Ceit, "vt": Vt, "tapped": Tapped}[name]()), path)


def photos(count, size=(96, 128)):
    images = probe_images(size)
    return [np.roll(images[at % len(images)], 7 * (1 + at), (0, 1)) for at in range(count)]


def write_masks(tiny, parent, count):
    """A data set that is labelled by the FP32 network itself."""
    model = tokenrt.load(tiny("vt", "fp32").folder)
    for part in ("images", "masks"):
        (parent / "data" / part).mkdir(parents=True)
    for at, image in enumerate(photos(count, SIZE)):
        cv2.imwrite(str(parent / "data" / "images" / f"{at}.png"), image)
        cv2.imwrite(str(parent / "data" / "masks" / f"{at}.png"), model.predict(image).mask)
    return parent / "data"


def write_images(folder, count, size=(96, 128)):
    folder.mkdir(parents=True)
    for at, image in enumerate(photos(count, size)):
        cv2.imwrite(str(folder / f"{at}.png"), image)
    return folder
