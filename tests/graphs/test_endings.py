"""However someone's file ends, the finished bundle gives that file's own answers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tokenrt
from tests.support.networks import SIZE, export, seeded
from tokenrt import TokenrtError
from tokenrt.bundle.probe import probe_images
from tokenrt.graphs.canonical import endings
from tokenrt.pipeline.models.network import normalise

IMAGES = probe_images(SIZE)[5:9]


class Ending(nn.Module):
    def __init__(self, channels, end):
        super().__init__()
        self.conv, self.end = nn.Conv2d(3, channels, 2, 2), end

    def forward(self, x):
        return self.end(3 * self.conv(x))


def larger(x, mode="bilinear"):
    return F.interpolate(x, SIZE, mode=mode)


def pooled(x):
    return x.mean((2, 3))


def both(first, second):
    return (first + second) / 2


@pytest.fixture
def imported(tmp_path, build):
    def make(channels, end, **options):
        network = seeded(Ending(channels, end), 3)
        bundle = build(onnx=export(network, tmp_path / "net.onnx"), resize="stretch", **options)
        model = tokenrt.load(bundle.folder)
        return model, model.predict_batch(IMAGES), network(normalise(IMAGES)).detach().numpy()

    return make


MASKS = {  # channels, the ending, and how its output is read
    "one logit": (1, larger, lambda y: y[:, 0] > 0),
    "sigmoid, resized": (1, lambda x: larger(x.sigmoid()), lambda y: y[:, 0] > 0.5),
    "sigmoid, clipped": (1, lambda x: larger(x).sigmoid().clamp(0.1, 0.9), lambda y: y[:, 0] > 0.5),
    "sigmoid, squeezed": (1, lambda x: larger(x).sigmoid()[:, 0], lambda y: y > 0.5),
    "sigmoid in bytes": (1, lambda x: 255 * larger(x.sigmoid()), lambda y: y[:, 0] > 127.5),
    "clipped alone": (1, lambda x: larger(x).clamp(0, 1), lambda y: y[:, 0] > 0.5),
    "two sigmoids": (
        1,
        lambda x: larger(both(x.sigmoid(), (x - 1).sigmoid())),
        lambda y: y[:, 0] > 0.5,
    ),
    "softmax's second": (2, lambda x: larger(x).softmax(1)[:, 1:], lambda y: y[:, 0] > 0.5),
    "threshold": (1, lambda x: (larger(x).sigmoid() > 0.7).float(), lambda y: y[:, 0]),
    "softmax, resized": (4, lambda x: larger(x.softmax(1)), lambda y: y.argmax(1)),
    "multi-label": (
        3,
        lambda x: larger(x - 1).sigmoid(),
        lambda y: np.where(y.max(1) > 0.5, y.argmax(1), 3),
    ),
    "indices": (4, lambda x: larger(x).argmax(1), lambda y: y),
    "indices, last": (
        4,
        lambda x: larger(x).permute(0, 2, 3, 1).sigmoid().argmax(3).byte(),
        lambda y: y,
    ),
    "indices, resized": (
        4,
        lambda x: larger(x.argmax(1, True).float(), "nearest"),
        lambda y: y[:, 0],
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(imported, name):
    channels, end, read = MASKS[name]
    model, results, output = imported(channels, end)
    expected = read(output).astype(np.uint8)
    assert np.bincount(expected.ravel()).max() < 0.97 * expected.size
    assert np.mean([each.mask for each in results] == expected) > 0.995
    assert (model.labels[-1] == "none") == (name == "multi-label")


CHANCES = {
    "softmax": (4, lambda x: pooled(x).softmax(1), lambda y: y),
    "log softmax": (4, lambda x: pooled(x).log_softmax(1), np.exp),
    "softmax, pooled": (4, lambda x: pooled(x.softmax(1)), lambda y: y),
    "softmax, clipped": (4, lambda x: pooled(x).softmax(1).clamp(0.2, 0.6), lambda y: y),
    "softmax by hand": (4, lambda x: (e := pooled(x).exp()) / e.sum(1, True), lambda y: y),
    "percent": (4, lambda x: 100 * pooled(x).softmax(1), lambda y: y / 100),
    "multi-label": (4, lambda x: pooled(x).sigmoid(), lambda y: y),
    "multi-label, pooled": (4, lambda x: pooled(x.sigmoid()), lambda y: y),
    "one sigmoid": (1, lambda x: pooled(x).sigmoid()[:, 0], lambda y: np.stack([1 - y, y], 1)),
    "one small logit": (
        1,
        lambda x: 0.01 * pooled(x) + 0.5,
        lambda y: 1 / (1 + np.exp(np.c_[y, -y])),
    ),
}


@pytest.mark.parametrize("name", CHANCES)
def test_probabilities(imported, name):
    channels, end, read = CHANCES[name]
    _, results, output = imported(channels, end)
    np.testing.assert_allclose([each.probabilities for each in results], read(output), atol=4e-3)


def test_a_classifier_that_ends_in_an_index(imported):
    _, results, output = imported(4, lambda x: pooled(x).softmax(1).argmax(1))
    assert [each.index for each in results] == output.tolist()


@pytest.mark.parametrize(
    ("channels", "end", "cause"),
    [
        (4, lambda x: pooled(x).topk(2).indices, "no ArgMax made"),
        (3, lambda x: x > 0, "several yes-or-no"),
        (1, lambda x: 5 * x.relu() + 1, "neither a logit nor a probability"),
        (4, lambda x: larger(x).softmax(2), "other answers"),
        (4, lambda x: larger(x).argmax(1).flip(2), "other answers"),
    ],
)
def test_what_cannot_be_read_is_refused(imported, channels, end, cause):
    with pytest.raises(TokenrtError, match=cause):
        imported(channels, end)


def test_the_check_comes_after_the_ends_are_changed(imported, monkeypatch):
    monkeypatch.setattr(endings, "_from_probabilities", lambda graph, x, *_: x)
    with pytest.raises(TokenrtError, match="other answers"):
        imported(*MASKS["sigmoid, resized"][:2])


def test_einsums_that_feed_each_other(tmp_path, build):
    class Chained(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.weight = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.ones(1, 16, 16))

        def forward(self, x):
            x = self.conv(x).flatten(2).transpose(1, 2)
            for _ in range(2):
                x = torch.einsum("bij,bjk->bik", x, self.weight)
            return x.mean(1)

    network = seeded(Chained())
    model = tokenrt.load(build(onnx=export(network, tmp_path / "e.onnx", dynamic=False)).folder)
    expected = network(normalise(IMAGES[:1])).detach()
    np.testing.assert_allclose(model.infer(IMAGES[:1]), expected, atol=2e-3)


def test_a_network_that_fp16_ruins_is_refused(imported):
    with pytest.raises(TokenrtError, match="PRECISION=fp32"):
        imported(4, lambda x: pooled(F.hardswish(x + 8000) - 8000))
