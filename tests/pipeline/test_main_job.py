"""`make engine` on the listed models, from the command line and from Python."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tokenrt
from tests.support import ROOT
from tests.support.networks import Ceit, export, seeded
from tokenrt import TokenrtError
from tokenrt.bundle import open_bundle
from tokenrt.bundle.targets import DEFAULT_SMS
from tokenrt.pipeline.catalogue import MODELS


def test_the_main_job(cli, tmp_path):
    said = cli("engine", "--model=ceit_t", "--precision=int8")
    bundle = open_bundle(tmp_path / "engines" / "ceit_t-int8")
    assert "11 LeFF" in said and "10-class DEMO weights" in said and "coeusguo/ceit" in said
    assert {each.sm for each in bundle.compiled.cubins} == set(DEFAULT_SMS)
    assert "69 to 104, as the GPU chooses, from pixels to logits, in one launch plan" in said
    assert bundle.manifest.int8_share >= 0.85
    assert "parsed the graph" in said and not list(bundle.folder.glob("*.plan"))
    assert " ..." not in cli("engine", "--model=ceit_t", "--precision=int8")
    assert not [each for each in bundle.manifest.files if str(ROOT).encode() in bundle.read(each)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_model_builds_at_every_precision(cli, name):
    fused = {
        "ceit": "11 Attention, 2 ClassAttention, 1 ClassHead, 1 ClassTokens, 1 ImageToTokens, "
        "11 LeFF",
        "vt_fpn": "4 Projector, 1 TokenTransformer, 4 Tokenizer",
        "resnet": "no fused op",
    }
    blocks = 2 if name == "vt_r18" else 3
    fused["vt"] = f"{blocks - 1} Projector, {blocks} TokenTransformer, {blocks} Tokenizer"
    for precision in ("fp32", "fp16", "int8"):
        size = ["--size=256x320"] if "fpn" in name else []
        said = cli(
            "engine",
            "--model",
            name,
            "--weights=random",
            "--target=orin",
            "--precision",
            precision,
            *size,
        )
        assert f"Matched: {fused[MODELS[name].family]}." in said
        assert "RANDOM" in said and "parsed the graph" in said and "stays native" not in said
        assert precision == "fp32" or "every layer has a kernel" in said


def test_the_library_builds_what_the_command_does(cli, tmp_path, monkeypatch):
    export(seeded(Ceit(depth=1)), tmp_path / "net.onnx")
    monkeypatch.chdir(tmp_path)
    options = {"size": (48, 80), "mean": (0.1, 0.2, 0.3), "std": 0.5, "batch": np.int64(2)}
    folder = tokenrt.build(onnx="net.onnx", plugins="off", backend="cpu", **options)
    assert folder == tmp_path / "engines" / "net-fp16" and tokenrt.load(folder).manifest.batch == 2
    typed = "--onnx=net.onnx --plugins=off --size=48x80 --mean=0.1,0.2,0.3 --std=0.5 --batch=2"
    assert " ..." not in cli("engine", *typed.split(), "--backend=cpu")
    for options, cause in (
        ({"precision": "int4"}, "PRECISION is 'int4'; it takes fp32, fp16, int8"),
        ({"batch": 1.5}, "BATCH is 1.5"),
        ({"precision": "INT8", "policy": "none.json"}, "No such file"),
        ({"modle": "x"}, "no option 'modle'"),
        ({"labels": ["a", "b"]}, "not a list"),
        ({"backend": "gpu"}, "no BACKEND"),
        ({"data": ".", "max_drop": float("nan")}, "MAX_DROP is nan"),
        ({"calib": "rtsp://me:hunter2@host/x"}, r"cannot be an address, and is rtsp://\*\*\*@"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            tokenrt.build("ceit_t", **options)
    program = (
        "import sys, tokenrt.pipeline.build; sys.exit(bool({'typer', 'torch'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_devices_wheel_has_no_demo_weights(tmp_path):
    for name in ("Makefile", "pyproject.toml", "README.md", "src", "requirements"):
        (tmp_path / name).symlink_to(ROOT / name)
    settings = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    settings["PIP_NO_BUILD_ISOLATION"] = "0"  # which turns it off, so no network is needed
    command = ["make", "-s", "-o", f"{sys.prefix}/.ready", "wheel", f"VENV={sys.prefix}"]
    subprocess.run(command, cwd=tmp_path, env=settings, check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert wheel.stat().st_size < 2e6
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    command = [sys.executable, "-m", "tokenrt", "engine", "--model=ceit_t"]
    said = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True).stderr
    assert "has no demo weights" in said
