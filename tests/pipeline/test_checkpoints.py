"""The models' definitions, and the checkpoints that load into them."""

import argparse
import json
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tokenrt
from tokenrt import TokenrtError
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.models.network import new_network
from tokenrt.pipeline.models.weights import load_network, stored_tensors


@pytest.mark.parametrize(
    ("precision", "backend"),
    [("fp32", "cpu"), pytest.param("fp16", "interpreter", marks=pytest.mark.slow)],
)
def test_an_official_checkpoint_gives_the_released_models_logits(
    shared, tmp_path, build, precision, backend
):
    reference, state = json.loads((shared / "reference" / "ceit_t.json").read_text()), {}
    for name, shape in reference["state_dict"].items():
        z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        value = 0.1 * z
        if name.endswith("running_var"):
            value = 1 + 0.3 * np.tanh(z)
        elif name.endswith("weight"):
            value = 1 + 0.1 * z if len(shape) == 1 else z / np.sqrt(np.prod(shape[1:]))
        state[name] = torch.tensor(0) if "num_batches" in name else torch.tensor(value).float()
    others = {"model_ema": state, "epoch": 299, "args": argparse.Namespace(lr=5e-4)}
    torch.save({"model": state, **others}, tmp_path / "checkpoint.pth")
    options = {"weights": str(tmp_path / "checkpoint.pth"), "plugins": "auto", "target": "orin"}
    model = tokenrt.load(build("ceit_t", precision, **options).folder, backend)
    for seed, logits in enumerate(reference["logits"]):
        cells = np.random.RandomState(seed).randint(0, 256, (17, 17, 3)).astype(np.uint8)
        frame = cells.repeat(16, 0).repeat(16, 1)[:256, :256]
        allowed = 1e-3 if precision == "fp32" else 0.01 * np.std(logits)
        np.testing.assert_allclose(model.predict(frame).logits, logits, atol=allowed)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("ceit_t", 6_356_904),
        ("ceit_s", 24_204_840),
        ("ceit_b", 94_405_416),
        ("resnet18", 11_689_512),
    ],
)
def test_parameter_counts(name, count):
    with torch.device("meta"):
        module = new_network(MODELS[name], [""] * 1000, (224, 224)).module
    assert sum(each.numel() for each in module.parameters()) == count


def test_weights_load_however_they_were_saved(tmp_path):
    spec = MODELS["ceit_t"]
    state = stored_tensors(new_network(spec, list("abc"), (384, 384)))
    wrapped = {f"module.{name}": each.half() for name, each in state.items()}
    for at, content in enumerate((state, {"state_dict": wrapped})):
        torch.save(content, tmp_path / f"{at}.pth")
        network = load_network(spec, tmp_path / f"{at}.pth")
        assert (network.size, len(network.labels)) == ((384, 384), 3)
        torch.testing.assert_close(
            network.module.head.weight.data, state["head.weight"], atol=1e-4, rtol=0
        )
    assert load_network(spec, tmp_path / "0.pth", (96, 160)).module.pos_embed.shape == (1, 61, 192)


def test_checkpoints_load_as_training_scripts_save_them(tmp_path, monkeypatch):
    spec = MODELS["vt_r18"]
    state = stored_tensors(new_network(spec, list("abc"), (32, 32)))
    other = {name: each + 1 for name, each in state.items()}
    lightning = SimpleNamespace(AttributeDict=type("AttributeDict", (dict,), {}))
    lightning.AttributeDict.__module__ = "lightning_fabric.utilities.data"
    for name in ("lightning_fabric", "lightning_fabric.utilities.data"):
        monkeypatch.setitem(sys.modules, name, lightning)

    def under(prefix, tensors=state):
        return {prefix + name: each for name, each in tensors.items()}

    def load(content):
        torch.save(content, tmp_path / "saved.ckpt")
        return load_network(spec, tmp_path / "saved.ckpt").module.head.weight

    for content in (
        {
            "state_dict": under("model.") | under("ema.", other) | {"loss.weight": torch.ones(3)},
            "hyper_parameters": lightning.AttributeDict(lr=0.1, data=tmp_path),
        },
        {"state_dict": under("backbone._orig_mod.")},
        under("_orig_mod.module."),
        {name.replace("layer1.", "layer1._orig_mod."): each for name, each in state.items()},
        {"epoch": 1, "model_state_dict": state, "optimizer_state_dict": {"state": {}}},
        {"weights_so_far": state, "best": np.float64(0.9), "history": np.arange(3.0)},
    ):
        assert load(content).equal(state["head.weight"])
    for content in (under("student.") | under("teacher.", other), {"a": state, "b": other}):
        with pytest.raises(TokenrtError, match="Save the one to use"):
            load(content)


def test_bad_weights_are_refused_and_run_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    state = stored_tensors(new_network(MODELS["ceit_t"], list("abc"), (64, 64)))
    for model, content, cause in (
        ("ceit_s", state, "does not hold ceit_s"),
        ("vt_r18", state, "does not hold vt_r18"),
        ("ceit_t", state | {"norm.bias": state["norm.bias"] / 0}, "norm.bias.*NaN"),
        ("ceit_t", {"model": Code()}, "could run code"),
        ("ceit_t", [1, 2], "no state_dict"),
    ):
        torch.save(content, tmp_path / "bad.pth")
        with pytest.raises(TokenrtError, match=cause):
            load_network(MODELS[model], tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()
