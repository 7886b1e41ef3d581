"""Only what is stale is made again, and a bundle is replaced whole or not at all."""

import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenrt
from tests.support import ROOT
from tests.support.networks import Ceit, export, seeded, write_images
from tokenrt import TokenrtError
from tokenrt.bundle import GRAPH, open_bundle
from tokenrt.options import BuildOptions
from tokenrt.pipeline import runner
from tokenrt.pipeline.build import existing_or_new, make_bundle
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages import flow, publish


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


KILLED = """
import os, sys
from tokenrt import cli
from tokenrt.utils import files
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
