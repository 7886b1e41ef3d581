"""`make engine` and the bundle: weights, the cache, kills, damage and limits."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import ROOT
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from others import Ceit, export, photos, seeded, write_images
from tritonclient.grpc.model_config_pb2 import ModelConfig

import tokenrt
from tokenrt import TokenrtError
from tokenrt.bundle import GRAPH, MANIFEST, open_bundle
from tokenrt.kernels.targets import DEFAULT_SMS
from tokenrt.options import BuildOptions
from tokenrt.pipeline.build import existing_or_new, make_bundle
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.models.network import new_network
from tokenrt.pipeline.models.weights import load_network, stored_tensors
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages import flow, publish, runner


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
        size = ["--size=256x320"] * ("fpn" in name)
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


@pytest.fixture
def engine(tmp_path, capsys):
    """Builds a small network. Gives the first word of each stage that ran."""
    export(seeded(Ceit(depth=1)), tmp_path / "net.onnx")

    def run(precision="fp16", **options):
        options = BuildOptions(
            None, precision, onnx=tmp_path / "net.onnx", **{"plugins": "off", **options}
        )
        make_bundle(resolve(options, tmp_path / "bundle"))
        return [
            line.split()[0] for line in capsys.readouterr().err.splitlines() if line.endswith("...")
        ]

    return run


def test_only_what_is_stale_is_made_again(engine, tmp_path, monkeypatch):
    calib = write_images(tmp_path / "photos", 9)
    (calib / "gone.png").symlink_to("nowhere")
    assert engine("fp16", calib=calib) == [
        "Exporting",
        "Rewriting",
        "Calibrating",
        "Making",
        "Converting",
    ]
    assert engine("int8", calib=calib) == ["Calibrating", "Converting"]
    assert engine("int8", calib=calib) == []
    assert engine("int8", calib=calib, batch=2) == ["Converting"]
    shutil.copy(write_images(tmp_path / "more", 1, (64, 64)) / "0.png", calib / "0.png")
    assert engine("int8", calib=calib, batch=2) == ["Calibrating", "Converting"]
    assert engine() == ["Converting"]
    (tmp_path / "bundle" / GRAPH).write_bytes(b"damaged")
    (tmp_path / "bundle" / "notes.txt").write_text("mine")
    (tmp_path / "bundle" / "old.plan").touch()
    assert engine() == ["Converting"]
    assert (tmp_path / "bundle" / "notes.txt").read_text() == "mine"
    assert (tmp_path / "bundle" / "old.plan").exists()  # no record lists it
    shutil.rmtree(tmp_path / ".tokenrt-work")
    assert engine() == []
    monkeypatch.setattr(runner, "code_digest", lambda: "an upgrade")
    assert engine() == ["Exporting", "Rewriting", "Making", "Converting"]
    export(seeded(Ceit(depth=1), seed=1), tmp_path / "net.onnx")
    with pytest.raises(TokenrtError, match="made with other weights"):
        existing_or_new(resolve(BuildOptions(onnx=tmp_path / "net.onnx"), tmp_path / "bundle"))
    assert engine() == ["Exporting", "Rewriting", "Making", "Converting"]


def test_ranges_are_measured_again_when_a_pattern_changes(tmp_path):
    """The key is read in a new process, from a copy of the code."""
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("*.safetensors"))
    program = (
        "from tokenrt.options import BuildOptions as O; from tokenrt.pipeline.stages import flow;"
        "from tokenrt.pipeline.request import resolve; r = resolve(O('ceit_t', weights='random'));"
        "print(flow.calibrated(r, flow.rewritten(r)).key)"
    )

    def key():
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "src")

    before = key()
    request = resolve(BuildOptions("ceit_t", weights="random"))
    assert before.decode().strip() == flow.calibrated(request, flow.rewritten(request)).key
    with (tmp_path / "src/tokenrt/plugins/leff/pattern.py").open("a") as file:
        file.write("# changed")
    assert key() != before


def test_a_stage_runs_again_only_for_other_inputs_or_a_damaged_result(tmp_path):
    runs = []

    def read(file: runner.HashedPath, times: int) -> bytes:
        runs.append(times)
        return file.path.read_bytes() * times

    def result(name, times):
        file = runner.HashedPath(tmp_path / name)
        return runner.Stage(
            None, bytes.upper, runner.Stage(None, read, file, times, keep_in=tmp_path)
        ).result

    for name, text in (("a", "x"), ("moved", "x"), ("b", "y")):
        (tmp_path / name).write_text(text)
    found = [result(*each) for each in (("a", 1), ("moved", 1), ("a", 2), ("b", 2))]
    assert (found, runs) == ([b"X", b"X", b"XX", b"YY"], [1, 2, 2])
    kept = tmp_path / "read.stage"
    kept.write_bytes(kept.read_bytes().replace(b"yy", b"zz"))
    assert result("b", 2) == b"YY"
    with pytest.raises(AttributeError, match="key"):  # its content would not count
        assert runner.Stage(None, read, tmp_path / "a", 1).key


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


KILLED = """
import os, sys
from tokenrt import cli, files
real, left = files.sync, int(sys.argv.pop(1))
def sync(path):
    global left
    left -= 1
    os.kill(os.getpid(), 9) if left < 0 else real(path)
files.sync = sync
cli.main()
"""


def test_a_kill_at_any_write_leaves_the_old_bundle_or_the_new(engine, tmp_path):
    engine("fp32")
    export(seeded(Ceit(depth=1), seed=1), tmp_path / "net.onnx")
    arguments = ["engine", "--onnx=net.onnx", "--out=bundle", "--precision=fp16", "--target=rtx40"]
    seen = []
    for writes in (0, 1, 3, 1, 3, 8, 10, 11, 0, 99):
        done = subprocess.run(
            [sys.executable, "-c", KILLED, str(writes), *arguments],
            cwd=tmp_path,
            capture_output=True,
        )
        bundle = open_bundle(tmp_path / "bundle")
        assert all(map(bundle.read, bundle.manifest.files))
        seen.append((bundle.manifest.precision, done.returncode))
    assert seen[:5] == [("fp32", -9)] * 5 and seen[-1] == ("fp16", 0)
    assert (tmp_path / "bundle" / "rtx.plan").exists()
    assert not list(tmp_path.rglob(".partial*"))


def test_a_full_disk_two_builds_and_a_file_system_without_exchange(
    engine, cli, tmp_path, monkeypatch
):
    engine("fp32")
    arguments = ["engine", "--onnx=net.onnx", "--out=bundle", "--plugins=off", "--backend=cpu"]
    full = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    assert "too large" in cli(*arguments, fails=True, preexec_fn=full)
    assert tokenrt.load(tmp_path / "bundle").manifest.precision == "fp32"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda batch: cli(*arguments, f"--batch={batch}"), (2, 3)))
    assert tokenrt.load(tmp_path / "bundle").manifest.batch in (2, 3)
    monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    engine(batch=5)
    assert tokenrt.load(tmp_path / "bundle").manifest.batch == 5


def test_out_never_replaces_someone_elses_folder(engine, tmp_path):
    write_images(tmp_path / "bundle", 1)
    with pytest.raises(TokenrtError, match="not a bundle"):
        engine()


@pytest.fixture(scope="module")
def copied(tiny, tmp_path_factory):
    bundle = tiny("ceit", "fp16", plugins="auto", target="orin", batch=2)
    folder = shutil.copytree(bundle.folder, tmp_path_factory.mktemp("copy") / "bundle")
    return folder, (folder / MANIFEST).read_text()


def test_a_damaged_or_newer_bundle_names_the_file(copied):
    folder, text = copied
    manifest = json.loads(text)
    outside = manifest["files"] | {"../secret": "0"}
    for content, cause in (
        (text[:200], "manifest.json"),
        (json.dumps({"format": 99}), "newer"),
        (json.dumps(manifest | {"files": outside}), "outside"),
        (json.dumps(manifest | {"batch": 10**9}), "BATCH"),
        (
            json.dumps(manifest | {"files": manifest["files"] | {GRAPH: "0"}}),
            "model.onnx is missing or damaged",
        ),
    ):
        (folder / MANIFEST).write_text(content)
        with pytest.raises(TokenrtError, match=cause):
            tokenrt.load(folder)
    (folder / MANIFEST).write_text(text)
    (folder / "link").symlink_to(folder.parent)
    with pytest.raises(TokenrtError, match="outside"):
        open_bundle(folder).read("link/secret")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=5)
    | st.sampled_from(["../x", "/etc/x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), JSON)
def test_any_change_to_a_manifest_opens_safely_or_is_our_error(copied, steps, value):
    folder, text = copied
    manifest = inner = json.loads(text)
    for step in steps:
        if isinstance(inner, dict | list) and inner:
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            parent, key = inner, keys[step % len(keys)]
            inner = parent[key]
    parent[key] = value
    (folder / MANIFEST).write_text(json.dumps(manifest))
    try:
        opened = open_bundle(folder)
    except TokenrtError as error:
        assert MANIFEST in str(error)
    else:
        names = [*opened.manifest.files, *(each.file for each in opened.compiled.cubins)]
        assert all((folder / name).resolve().is_relative_to(folder) for name in names)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_bundle_still_opens(release):
    """Stored as that release wrote it. It is never made again."""
    folder = ROOT / "tests" / "stored" / release
    expected = json.loads((folder / "expected.json").read_text())
    model = tokenrt.load(folder / "bundle", "cpu")
    frame = np.arange(48 * 80 * 3).reshape(48, 80, 3).astype(np.uint8)
    np.testing.assert_allclose(model.predict(frame).logits, expected, atol=0.02)
    bundle = open_bundle(folder / "bundle")
    assert bundle.compiled.cubins and all(map(bundle.read, bundle.manifest.files))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model=ceit_t --size=100000", "32 to 2048"),
        ("--model=ceit_t --batch=100000", "1 to 256"),
        ("--model=ceit_t --batch=0", "1 to 256"),
        ("--model=vt_fpn_r18 --size=2048 --batch=200", "past the limit"),
        ("--model=vt_fpn_r18 --size=360x480", "multiples of 32"),
        ("--model=vt_r50", "make train MODEL=vt_r50"),
        ("--model=vit", "Choose from"),
        ("--model=ceit_t --target=t4", "no TARGET"),
        ("--model=ceit_t --weights=none.pth", "no weights file"),
    ],
)
def test_bad_options_are_refused_under_a_memory_cap(cli, tmp_path, arguments, cause):
    cap = lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))  # noqa: E731
    assert cause in cli("engine", *arguments.split(), fails=True, preexec_fn=cap)
    assert not list(tmp_path.iterdir())


def test_make_passes_its_options_as_text(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "tokenrt").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "bin" / "tokenrt").chmod(0o755)
    (tmp_path / ".ready").touch()
    text = f"rtsp://me:p$w@host/a b'\"`touch {tmp_path}/ran`$(shell touch {tmp_path}/ran);#&x=%"
    settings = {name: value for name, value in os.environ.items() if "MAKE" not in name} | {
        "SIZE": "9"
    }

    def make(*arguments):
        command = ["make", "-s", "video", f"VENV={tmp_path}", *arguments]
        return subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)

    said = make(
        f"SOURCE={text}", "BUNDLE=my bundle", "MAX_DROP=0.3", "VERBOSE=1"
    ).stdout.splitlines()
    assert sorted(said) == sorted(
        ["video", f"--source={text}", "--max-drop=0.3", "--verbose", "--", "my bundle"]
    )
    assert not (tmp_path / "ran").exists()
    assert "hunter2" not in make("SOURCE=", "rtsp://me:hunter2@host/x").stderr
    assert "no option MODLE" in make("MODLE=ceit_t").stderr


def test_predict_takes_what_opencv_gives(tiny):
    model, frame = tokenrt.load(tiny("ceit", "fp32", batch=2).folder), photos(1)[0]
    first = model.predict(frame)
    kept, grey = first.logits.copy(), frame[..., 0].copy()
    for given_frame, same in (
        (frame[::-1, 10:90], frame[::-1, 10:90].copy()),
        (frame[..., ::-1], frame[..., ::-1].copy()),
        (grey, np.dstack([grey] * 3)),
        (np.dstack([frame, grey]), frame),
    ):
        np.testing.assert_array_equal(model.predict(given_frame).logits, model.predict(same).logits)
    for batched, alone in zip(
        model.predict_batch(photos(3)), map(model.predict, photos(3)), strict=True
    ):
        np.testing.assert_allclose(batched.logits, alone.logits, atol=1e-5)
    np.testing.assert_array_equal(first.logits, kept)
    huge = np.broadcast_to(np.uint8(0), (40_000, 40_000, 3))
    for bad in (frame / 255, frame[None], frame[..., :2], frame[:0], None, "a.jpg", huge):
        with pytest.raises(TokenrtError, match="frame"):
            model.predict(bad)
    for shape in ((1, 1), (1, 5000), (5000, 2)):
        assert np.isfinite(model.predict(np.zeros(shape, np.uint8)).logits).all()


@pytest.mark.parametrize(("name", "batch"), [("ceit", 2), ("vt", 4)])
def test_a_model_repository_fits_the_servers_schema(tiny, cli, tmp_path, name, batch):
    cli("package", tiny(name, "int8", batch=batch).folder, "--triton=models", "--onnx=plain.onnx")
    assert "exists" in cli("package", tiny(name, "fp32").folder, "--onnx=plain.onnx", fails=True)
    folder, ours = sorted((tmp_path / "models").iterdir())
    served = text_format.Parse((ours / "config.pbtxt").read_text(), ModelConfig())
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    assert (config.name, config.max_batch_size) == (folder.name, batch)
    assert (served.name, served.backend, served.output) == (ours.name, "python", config.output)
    assert config.HasField("dynamic_batching") and list(config.input[0].dims) == [48, 80, 3]
    for path in (folder / "1" / "model.onnx", tmp_path / "plain.onnx"):
        outputs = onnxruntime.InferenceSession(path).run(
            None, {"images": np.zeros((batch, 48, 80, 3), np.uint8)}
        )
        assert [list(each.shape[1:]) for each in outputs] == [
            list(each.dims) for each in config.output
        ]
    assert "LayerNormalization" not in {
        n.op_type for n in onnx.load(tmp_path / "plain.onnx").graph.node
    }
    assert len((folder / "labels.txt").read_text().splitlines()) == config.output[0].dims[0]
