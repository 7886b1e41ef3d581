"""No command loses a file, mixes two runs, shows a password or ends in a traceback."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import av
import pytest
import tomllib

import tokenrt
from tests.support import ROOT
from tests.support.networks import write_images
from tokenrt import TokenrtError
from tokenrt.benchmarks.video import moving_scene, write_clip
from tokenrt.bundle import open_bundle
from tokenrt.cli.bench import publish
from tokenrt.engine.building import build_here
from tokenrt.options import BuildOptions
from tokenrt.pipeline.build import make_bundle
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.training.train import train
from tokenrt.utils.files import claiming, write_whole
from tokenrt.utils.tables import Table
from tokenrt.video import Outputs, gstreamer, run

TOKENRT = [sys.executable, "-m", "tokenrt"]


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "clip.mp4", (48, 64), 6)


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_users_export_folder_is_no_bundle(bundle, common, tmp_path):
    (folder := tmp_path / "export").mkdir()
    shutil.copy(common / "vt.onnx", folder / "model.onnx")
    (folder / "manifest.json").write_text('{"format": 1, "files": {"model.onnx": "mine"}}')
    (folder / "probe.npz").write_text("mine")
    before = contents(folder)
    with pytest.raises(TokenrtError, match="not a bundle"):
        make_bundle(resolve(BuildOptions(onnx=common / "vt.onnx"), folder))
    assert contents(folder) == before


def test_a_new_bundle_replaces_only_what_the_records_list(bundle, common, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1/bundle", tmp_path / "bundle")
    build_here(open_bundle(folder), "rtx")

    def engine(onnx=common / "vt.onnx"):
        make_bundle(resolve(BuildOptions(None, "fp16", onnx=onnx, plugins="off"), folder))

    with pytest.raises(TokenrtError, match="is the input"):
        make_bundle(
            resolve(BuildOptions(onnx=common / "vt.onnx", labels=folder / "manifest.json"), folder)
        )
    for name in ("plans.json", "mine.plan", "mine.plan.json", "kernels/mine.cu"):
        (folder / name).write_text("{}")
    with pytest.raises(TokenrtError, match=r"plans\.json is not the bundle's"):
        engine()
    (folder / "plans.json").unlink()
    with (folder / "log.txt").open("w") as log:
        engine()
        log.write("still being written")
    assert (folder / "log.txt").read_text() == "still being written"
    assert [each.name for each in (folder / "kernels").iterdir()] == ["mine.cu"]
    assert sorted(each.name for each in folder.glob("*.plan*")) == ["mine.plan", "mine.plan.json"]


def test_two_builds_to_one_folder_both_finish(bundle, tiny, common, cli, tmp_path):
    tiny("ceit", "fp16")

    def engine(name):
        return cli(
            "engine",
            "--onnx",
            common / f"{name}.onnx",
            "--plugins=off",
            "--target=rtx40",
            "--out=both",
        )

    with ThreadPoolExecutor() as pool:
        assert all("rtx.plan" in said for said in pool.map(engine, ("vt", "ceit")))
    written = (tmp_path / "both" / "rtx.plan").stat().st_mtime_ns
    build_here(open_bundle(tmp_path / "both"), "rtx")
    assert (tmp_path / "both" / "rtx.plan").stat().st_mtime_ns == written


def test_an_output_is_never_an_input(bundle, clip, cli, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    before = contents(tmp_path)
    for command in (
        ["video", folder, "--source", clip, "--results", folder / "manifest.json"],
        ["bench", folder, "--out", folder / "plans.json"],
    ):
        assert "is the input" in cli(*command, fails=True)
    assert contents(tmp_path) == before
    assert gstreamer.files_read_by(f'filesrc location="{clip}" ! decodebin') == (clip,)
    (tmp_path / "notes.md").write_text("mine")
    with pytest.raises(TokenrtError, match=r"would replace.*notes\.md"):
        publish([Table("", "", [])], tmp_path / "notes.json")


@pytest.mark.parametrize("name", ["out", "results", "masks"])
def test_a_second_run_to_one_output_is_refused(bundle, clip, tmp_path, name):
    model = tokenrt.load(bundle)
    outputs = Outputs(**{name: tmp_path / {"out": "o.mp4", "results": "r", "masks": "m"}[name]})

    def second_run(frame, result):
        with pytest.raises(TokenrtError, match=r"Another run|mixed in"):
            run(model, clip, outputs)

    assert run(model, clip, outputs, second_run).frames == 6
    assert not list(tmp_path.rglob(".*"))


def test_a_second_training_to_one_output_is_refused(tmp_path):
    with (
        claiming(out := tmp_path / "w.safetensors"),
        pytest.raises(TokenrtError, match="Another run"),
    ):
        train(MODELS["vt_r18"], tmp_path, out)


def test_writers_of_one_file_never_mix_and_keep_it_private(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    versions = [bytes([at]) * 200_000 * (at + 1) for at in range(4)]

    def write_and_read(content):
        write_whole(path, content)
        return path.read_bytes() in versions

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, versions * 8))
    assert path.stat().st_mode & 0o777 == 0o600 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("live", [False, True])
def test_a_link_is_written_through(bundle, clip, tmp_path, live):
    (tmp_path / "far").mkdir()
    for name in ("o.mp4", "r.jsonl"):
        (tmp_path / "far" / name).write_text("earlier")
        (tmp_path / name).symlink_to(f"far/{name}")
    source = moving_scene((48, 64), 6, rate=30) if live else clip
    run(tokenrt.load(bundle), source, Outputs(tmp_path / "o.mp4", tmp_path / "r.jsonl"))
    assert (tmp_path / "o.mp4").is_symlink() and (tmp_path / "r.jsonl").is_symlink()
    assert "frame" in (tmp_path / "far/r.jsonl").read_text()
    assert (tmp_path / "far/r.1.jsonl").exists() == live


def test_a_pipe_and_a_device_are_written_through(bundle, clip, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.mp4")
    reader = threading.Thread(
        target=lambda: (tmp_path / "got").write_bytes(pipe.read_bytes()), daemon=True
    )
    reader.start()
    run(tokenrt.load(bundle), clip, Outputs(pipe, "/dev/null"))
    reader.join()
    assert pipe.is_fifo() and len(list(av.open(str(tmp_path / "got")).decode(video=0))) == 6


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_results_on_standard_output_have_it_to_themselves(bundle, clip, tmp_path, name):
    (log := tmp_path / "log").write_text('{"frame": -1}\n')
    with log.open("a") as appended:
        command = [*TOKENRT, "video", bundle, "--source", clip, "--results", name]
        subprocess.run(command, cwd=tmp_path, stdout=appended, check=True)
    assert [json.loads(line)["frame"] for line in log.open()] == list(range(-1, 6))


def commands(bundle, common, clip):
    for name in ("a", "b"):
        write_images(clip.with_name("data") / name, 10, (32, 32))
    return {
        "engine": ["--onnx", common / "vt.onnx", "--target=orin"],
        "train": [
            "--model=vt_r18",
            "--weights=demo",
            "--data=data",
            "--size=32",
            "--out=w.safetensors",
            "--epochs=50",
        ],
        "video": [bundle, "--source", clip, "--out=o.mp4"],
        "report": [bundle, "--data", clip],
        "package": [bundle, "--onnx=plain.onnx", "--triton=models"],
        "bench": [bundle],
    }


@pytest.mark.parametrize("name", ["engine", "train", "video", "report", "package"])
def test_a_full_disk_is_an_error(bundle, common, clip, cli, tmp_path, name):
    full = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))  # noqa: E731
    said = cli(name, *commands(bundle, common, clip)[name], fails=True, preexec_fn=full)
    assert "error: " in said and "too large" in said
    assert not list(tmp_path.rglob(".partial*"))


def test_a_full_standard_output_is_an_error():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run([*TOKENRT, "doctor"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr == "error: [Errno 28] No space left on device\n"


@pytest.mark.parametrize(
    ("name", "after"), [("engine", "Exporting"), ("engine", "Compiling"), ("train", "Training")]
)
def test_ctrl_c_gives_no_traceback(bundle, common, clip, tmp_path, name, after):
    process = subprocess.Popen(
        [*TOKENRT, name, *commands(bundle, common, clip)[name]],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert any(after in line for line in process.stderr)
    time.sleep(0.15)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does, to its children too
    said = process.stderr.read()
    assert process.wait() == 130 and "Traceback" not in said and said.endswith("Stopped.\n")


@pytest.mark.parametrize("address", ["rtsp://me:hunter2@127.0.0.1/x", "me:hunter2@127.0.0.1/x"])
def test_an_address_is_never_a_path_and_its_password_never_shows(cli, tmp_path, address):
    for command in (
        ["report", "b", "--data", address],
        ["engine", f"--calib={address}"],
        ["train", "--out", address],
        ["video", "--source=0", "--serve", address],
        ["video", address],
        ["video", f"--sorce={address}"],
        [address],
    ):
        said = cli(*command, fails=True)
        assert "cannot be an address" in said and "hunter2" not in said
    for use in (tokenrt.load, lambda text: Outputs(results=text), lambda text: Outputs(masks=text)):
        with pytest.raises(TokenrtError, match=r"an address, and is (rtsp://)?\*\*\*@127"):
            use(address)
    assert not list(tmp_path.iterdir())


def test_the_extras_suit_cuda_12_and_jetpacks_opencv():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert "numpy<2" in extras["jetson"]
    assert [each.split(">")[0] for each in extras["gpu"] if "tensorrt" in each] == ["tensorrt-cu12"]
