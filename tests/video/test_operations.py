"""A running service: its health, its metrics, and upgrades that lose no recording."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.video import free_port, lines, times_in, wait_for
from tokenrt import Model, TokenrtError
from tokenrt.benchmarks.video import moving_scene
from tokenrt.utils.files import file_digest
from tokenrt.utils.urls import without_secrets
from tokenrt.video import Frame, LiveModel, Outputs, Source, Style, Summary, outlet, run

# The command line, with each source a live camera of 10 frames/s.
SERVICE = """
import tokenrt.cli, tokenrt.video.sources as sources
from tokenrt.benchmarks.video import moving_scene
sources._open = lambda *_: moving_scene((90, 160), 10**9, 10)
tokenrt.cli.main()
"""


def get(port, path, host="localhost"):
    """The status and the text; or None while nothing listens."""
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path, headers={"Host": host})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def problems(port):
    status, text = get(port, "/health")
    health = json.loads(text)
    assert (status, health["healthy"]) == ((503, False) if health["problems"] else (200, True))
    return health["problems"]


def metric(port, name, **labels):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = (each for family in families for each in family.samples if each.name == name)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def test_two_cameras_are_upgraded_to_a_good_bundle_and_refuse_bad_ones(tiny, spawn, tmp_path):
    first, second = tiny("vt", "fp16"), tiny("segmenter", "fp16")
    damaged, wrong = (shutil.copytree(first.folder, tmp_path / each) for each in ("cut", "wrong"))
    os.truncate(damaged / "model.onnx", 1000)
    # A probe of other answers, with a hash to match, so that only running it can tell.
    probe = dict(np.load(wrong / "probe.npz"))
    np.savez(wrong / "probe.npz", **probe | {"logits": -probe["logits"]})
    manifest = json.loads((wrong / "manifest.json").read_text())
    manifest["files"]["probe.npz"] = file_digest(wrong / "probe.npz")
    (wrong / "manifest.json").write_text(json.dumps(manifest))

    link, port = tmp_path / "current", free_port()
    link.symlink_to(first.folder)
    service = spawn(
        *(sys.executable, "-c", SERVICE, "video", link, "--source=a=0", "--source=b=1"),
        *("--out=o.mp4", "--results=r.jsonl", "--masks=m", f"--serve={port}"),
        stderr=subprocess.PIPE,
    )
    wait_for(lambda: get(port, "/health") and not problems(port))
    folders = [second.folder, damaged, wrong, tiny("ceit", "fp16").folder]
    for count, folder in enumerate(folders, 1):
        link.unlink()
        link.symlink_to(folder)
        service.send_signal(signal.SIGHUP)
        wait_for(lambda count=count: metric(port, "tokenrt_reloads_total") == count)
        assert metric(port, "tokenrt_bundle_info", id=second.manifest.id) == 1
        assert not problems(port)
    assert metric(port, "tokenrt_reloads_total", outcome="refused") == 3
    done = metric(port, "tokenrt_frames_total")
    wait_for(lambda: metric(port, "tokenrt_frames_total") > done + 6)
    service.terminate()
    said = service.communicate()[1]
    assert service.returncode == 0
    assert said.count(f"bundle {second.manifest.id} keeps running") == 3
    assert all(each in said for each in ("missing or damaged", "fails its probe", "classification"))
    for name in "ab":
        records = lines(tmp_path / f"r-{name}.jsonl")
        bundles = [each["bundle"] for each in records]
        old = bundles.count(first.manifest.id)
        assert old > 0 and set(bundles[old:]) == {second.manifest.id}
        assert len(list((tmp_path / "m" / name).glob("*.png"))) == len(records)
        assert len(times_in(tmp_path / f"o-{name}.mp4")) >= len(records)
        # A busy machine may drop a frame at any time, but a restart would lose tens.
        assert 0 < min(steps := np.diff([each["frame"] for each in records])) <= max(steps) <= 10


def constant(model, label, size, batch, labels):
    """It sees one class everywhere, and takes only its own size and batch, while it is open."""
    manifest = replace(model.manifest, size=size, batch=batch, labels=labels)

    def answer(images, names):
        assert images.shape[1:3] == size and len(images) <= batch and not closed
        time.sleep(0.002)
        return {"mask": np.full(images.shape[:3], labels.index(label), np.uint8)}

    closed = []
    close = partial(closed.append, True)
    backend = SimpleNamespace(name=label, outputs=["mask"], run=answer, close=close, closed=closed)
    return Model(manifest, backend)


def test_every_frame_in_flight_gets_one_models_size_labels_and_colours(model, tmp_path):
    kinds = [("car", (32, 48), 4, ["road", "car"]), ("sky", (64, 32), 1, ["sky", "car", "tree"])]
    models = [constant(model, *kinds[at % 2]) for at in range(21)]
    live, waiting = LiveModel(models[0]), models[1:]

    def upgrade(frame, result):
        if waiting and frame.index % 7 == 3 and frame.source == "a":
            with pytest.raises(TokenrtError, match="SHOW names 'car'"):
                live.change_to(constant(model, "sea", (32, 32), 1, ["sea"]))
            live.change_to(waiting.pop(0))

    colours = {"car": (255, 0, 0)}
    outputs = Outputs(None, tmp_path / "r.jsonl", tmp_path / "m", style=Style("car", 0.5, colours))
    sources = [replace(moving_scene((40, 60), 150), name=name) for name in "ab"]
    assert [each.frames for each in run(live, sources, outputs, upgrade)] == [150, 150]
    assert [bool(each.backend.closed) for each in models] == [True] * 20 + [False]
    labels = {each.manifest.id: each.backend.name for each in models}
    records = lines(tmp_path / "r-b.jsonl")
    assert {each["bundle"] for each in records} == set(labels)
    for record, path in zip(records, sorted((tmp_path / "m" / "b").glob("*.png")), strict=True):
        assert [each["label"] for each in record["classes"]] == [labels[record["bundle"]]]
        assert json.loads(Image.open(path).info["Comment"])["bundle"] == record["bundle"]
        is_red = Image.open(path).convert("RGB").getpixel((0, 0)) == colours["car"]
        assert is_red == (labels[record["bundle"]] == "car")


def test_health_fails_while_a_source_or_an_output_stalls(model, tmp_path, monkeypatch):
    monkeypatch.setattr(outlet, "STALL_SECONDS", 0.3)
    flowing, port, is_over = threading.Event(), free_port(), threading.Event()

    def frames(stop):
        for index in range(10**9):
            flowing.wait()
            if is_over.wait(0.02):
                return
            yield Frame(np.zeros((300, 400, 3), np.uint8), index, time.time())

    camera = Source('a "door"', frames, live=True, longest_gap=1)
    os.mkfifo(pipe := tmp_path / "masks")
    loop = threading.Thread(target=run, args=(model, camera, Outputs(masks=pipe, serve=port)))
    loop.start()
    try:
        wait_for(lambda: get(port, "/health"))
        assert problems(port) == ['a "door" has given no frame yet.']
        flowing.set()
        wait_for(lambda: problems(port) == [f"{pipe} has stalled."])
        assert metric(port, "tokenrt_healthy") == metric(port, "tokenrt_written_frames_total") == 0
        reader = subprocess.Popen(["cat", pipe], stdout=subprocess.DEVNULL)
        wait_for(lambda: not problems(port))
        flowing.clear()
        wait_for(lambda: "No frame of" in "".join(problems(port)))
        done = metric(port, "tokenrt_frames_total", source=camera.name)
        assert 0 < metric(port, "tokenrt_written_frames_total", output=str(pipe)) <= done
        assert metric(port, "tokenrt_stage_seconds_bucket", stage="inference", le="+Inf") >= done
        assert metric(port, "tokenrt_stage_seconds_sum", stage="inference") > 0
        assert get(port, "/metrics", host="another.example")[0] == 403
    finally:
        is_over.set()
        flowing.set()
        loop.join()
    assert reader.wait() == 0


def test_closing_the_terminal_stops_the_run_and_finishes_its_files(bundle, spawn, tmp_path):
    ours, theirs = pty.openpty()
    command = (sys.executable, "-c", SERVICE, "video", bundle, "--source=0", "--results=r.jsonl")
    service = spawn("setsid", "--ctty", *command, "--out=o.mp4", stdin=theirs)
    wait_for(lambda: len(lines(tmp_path / "r.jsonl")) > 3)
    os.close(theirs)
    os.close(ours)
    assert service.wait(30) == 0
    assert len(times_in(tmp_path / "o.mp4")) >= len(lines(tmp_path / "r.jsonl"))


def test_an_output_that_fails_with_no_message_is_a_problem():
    def broken(files):
        raise MemoryError

    failed = outlet.Outlet(outlet.Destination("out", broken, True, False), Summary())
    failed.write(Frame(np.zeros((2, 2, 3), np.uint8), 0, 0), None, None)
    assert wait_for(lambda: failed.problem) == "out has failed."


def test_a_monitor_sees_no_key_in_a_urls_path(model):
    scene, port = moving_scene((40, 60), 10**9, 20), free_port()
    silent = replace(scene, frames=lambda stop: iter(lambda: stop.wait() and None, None))
    cameras = [replace(x, name=f"rtsps://nvr/hunter{at}") for at, x in enumerate([scene, silent])]
    seen = []

    def look(frame, result):
        seen.extend(get(port, each)[1] for each in ("/health", "/metrics"))
        return False

    run(model, cameras, Outputs(serve=port), look)
    assert "rtsps://nvr/*** has given no frame" in seen[0] and '"rtsps://nvr/*** (2)"' in seen[1]
    assert "hunter" not in "".join([*seen, without_secrets("http://camera/video?hunter2")])
