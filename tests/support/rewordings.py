"""The papers' blocks in the other forms that public code has: the same mathematics, or nearly."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.networks import Block, Ceit

C, L, D = 32, 8, 64


class Tokenizers(nn.Module):
    """Each method makes (batch, L, D) tokens from a (batch, C, height, width) map."""

    def __init__(self, style):
        super().__init__()
        self.style, self.stem, self.head = style, nn.Conv2d(3, C, 4, 4), nn.Linear(L * D, 5)
        self.a, self.v, self.k = nn.Conv1d(C, L, 1), nn.Conv1d(C, D, 1), nn.Conv1d(C, 48, 1)
        self.grouped, self.norm = nn.Conv2d(C, D, 1, groups=4), nn.BatchNorm1d(D)
        self.wa, self.wv = (nn.Parameter(torch.zeros(1, C, n)) for n in (L, D))
        self.query, self.many = nn.Linear(D, 48), nn.Conv1d(C, 4 * L, 1)

    def forward(self, image):
        return self.head(getattr(self, self.style)(F.relu(self.stem(image))).flatten(1))

    def channels_first(self, x):
        x = x.flatten(2)
        shares = (self.a(x) / 3).softmax(2).transpose(1, 2)
        return torch.bmm(self.norm(self.v(x)), shares).transpose(1, 2)

    def einsum(self, x):
        x, times = x.flatten(2).transpose(1, 2), lambda a, b: torch.einsum("bij,bjk->bik", a, b)
        return times(times(x, 9 * self.wa).transpose(1, 2).softmax(-1), times(x, self.wv))

    def repeated(self, x):
        x = x.flatten(2).transpose(1, 2)
        shares = x.bmm(self.wa.expand(x.shape[0], -1, -1)).mul(9).softmax(1)
        return shares.transpose(1, 2).bmm(x.bmm(self.wv.repeat(x.shape[0], 1, 1)))

    def weights_first(self, x):
        x = x.flatten(2)
        return (9 * self.wa[0].T @ x).softmax(2) @ (self.wv[0].T @ x).transpose(1, 2)

    def grouped_values(self, x):
        shares = self.a(x.flatten(2))[:, None].transpose(2, 3).softmax(2)
        return self.grouped(x).reshape(x.shape[0], 4, D // 4, -1) @ shares

    def values_by_head(self, x):
        values = self.v(x.flatten(2)).unflatten(1, (4, -1)).transpose(2, 3)
        return self.a(x.flatten(2))[:, None].softmax(3) @ values

    def recurrent(self, x):
        queries, x = self.query(self.channels_first(x)), x.flatten(2)
        return (queries @ self.k(x) * 0.2).softmax(2) @ self.grouped(x[..., None])[
            ..., 0
        ].transpose(-1, -2)

    def learned_queries(self, x):
        keys = self.k(x.flatten(2))
        return (9 * self.query.weight.T[:L] @ keys).softmax(2) @ self.v(x.flatten(2)).transpose(
            1, 2
        )

    def non_local(self, x):
        shares = self.grouped(x).flatten(2).transpose(1, 2) @ self.v(x.flatten(2))
        return (shares.softmax(2) @ self.v(x.flatten(2) + 1).transpose(1, 2))[:, :L]

    def over_tokens(self, x):
        return self.a(x.flatten(2)).softmax(1) @ self.v(x.flatten(2)).transpose(-1, -2) / 30

    def own_shares(self, x):
        shares = self.many(x.flatten(2)).unflatten(1, (4, L)).softmax(3)
        return shares @ self.v(x.flatten(2)).unflatten(1, (4, -1)).transpose(-1, -2)

    def activated(self, x):
        return self.a(x.flatten(2)).softmax(2) @ self.v(x.flatten(2)).relu().transpose(-1, -2)


class Projectors(Tokenizers):
    """Each method mixes tokens into a (batch, positions, C) map."""

    def __init__(self, style):
        super().__init__(style)
        self.wq, self.out, self.other = (nn.Linear(C, C) for _ in range(3))
        self.wk, self.values, self.head = nn.Linear(D, C), nn.Linear(D, C), nn.Linear(C, 5)
        self.gamma = nn.Parameter(torch.ones(1))

    def forward(self, image):
        x = F.relu(self.stem(image))
        x = getattr(self, self.style)(x.flatten(2).transpose(-1, -2), self.channels_first(x))
        return self.head(x.relu().mean(1))

    def mixed(self, x, t):
        return (self.wq(x) @ self.wk(t).transpose(-1, -2)).softmax(2) @ self.values(t)

    def projected(self, x, t):
        return x + self.out(self.mixed(x, t))

    def gated(self, x, t):
        return self.gamma * self.mixed(x, t) + x

    def one_head(self, x, t):
        shares = (self.wq(x)[:, None] @ self.wk(t)[:, None].transpose(-1, -2)).softmax(3)
        return x + (shares @ self.values(t)[:, None])[:, 0]

    def fewer_keys(self, x, t):
        shares = self.wq(F.layer_norm(x, [C])) @ self.wk(t).transpose(1, 2)
        return x + shares.softmax(2) @ self.values(t)

    def with_a_scalar(self, x, t):
        """The export has a Mul whose input has no axis but the batch."""
        return self.projected(x, t) + (x.mean((1, 2)) * 3).sin()[:, None, None]

    def two_heads(self, x, t):
        q, k, v = (
            each.unflatten(2, (2, -1)).transpose(1, 2)
            for each in (self.wq(x), self.wk(t), self.values(t))
        )
        return x + ((q @ k.transpose(-1, -2)).softmax(3) @ v).transpose(1, 2).flatten(2)

    def elsewhere(self, x, t):
        return self.other(x) + self.mixed(x, t)

    def no_norms(self, x, t):
        return self.projected(x, t + (self.wk(t) @ self.values(t).transpose(-1, -2)).softmax(2) @ t)


class RewordedBlock(Block):
    def __init__(self, style):
        super().__init__("linear")
        self.form, self.each_head = style, nn.Linear(16, 48)
        self.apart = nn.ModuleList(nn.Linear(32, 32) for _ in "qkv")

    def attend(self, x):
        if "apart" in self.form:
            q, k, v = (each(x).unflatten(2, (2, 16)).transpose(1, 2) for each in self.apart)
        elif "shared" in self.form:
            q, k, v = self.each_head(x.unflatten(2, (2, 16)).transpose(1, 2)).chunk(3, 3)
        else:
            q, k, v = self.to_qkv(x).unflatten(2, (2, 48)).transpose(1, 2).chunk(3, 3)
        return self.out(((q @ k.transpose(-1, -2) / 4).softmax(3) @ v).transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attend(self.n1(x))
        y = F.gelu(self.b1(self.up(self.n2(x[:, 1:])).transpose(-1, -2))).unflatten(2, self.grid)
        y = self.down(F.gelu(self.local(y)).flatten(2).transpose(-1, -2))
        if "padded" in self.form:
            return x + F.pad(y, (0, 0, 1, 0))
        return torch.cat([x[:, 0].unsqueeze(1), y + x[:, 1:]], 1)


def reworded_ceit(style):
    network = Ceit()
    network.blocks = nn.Sequential(RewordedBlock(style), RewordedBlock(style))
    return network


class Everything(Ceit):
    """Reworded blocks, LCA as the paper's code has it, and a tokenizer with its projector."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(RewordedBlock("apart"), RewordedBlock("shared padded"))
        self.places, self.norm = nn.Parameter(torch.zeros(1, 2, 32)), nn.LayerNorm(32)
        self.q, self.kv, self.out = nn.Linear(32, 32), nn.Linear(32, 64), nn.Linear(32, 32)
        self.vt = Projectors("projected")

    def forward(self, image):
        x, tokens = self.stem(image).flatten(2).transpose(1, 2), []
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        for block in self.blocks:
            tokens.append((x := block(x))[:, 0])
        y = self.norm(stack := torch.stack(tokens, 1) + self.places)
        q = self.q(y.split([1, 1], 1)[1]).unflatten(2, (2, 16)).transpose(1, 2)
        k, v = self.kv(y).unflatten(2, (2, 2, 16)).permute(2, 0, 3, 1, 4)
        y = ((q @ k.transpose(2, 3) / 4).softmax(3) @ v).transpose(1, 2).flatten(2)
        return self.head(stack[:, 1:] + self.out(y))[:, 0, :5] + self.vt(image)
