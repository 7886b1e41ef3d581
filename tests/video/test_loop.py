"""The video loop, with real files, streams, windows and browsers."""

import functools
import http.client
import http.server
import os
import signal
import subprocess
import sys
import threading
import time

import cv2
import numpy as np
import pytest
from PIL import Image, ImageGrab

import tokenrt
from tests.support import ROOT
from tests.support.networks import SIZE, photos, write_images
from tests.support.video import free_port, lines, need, times_in, wait_for
from tokenrt import TokenrtError
from tokenrt.benchmarks.video import FixedAnswer, moving_scene, write_clip
from tokenrt.data.videos import spread_frames, usable_rate
from tokenrt.model import Model
from tokenrt.paint import Paint
from tokenrt.utils.urls import without_secrets
from tokenrt.video import Outputs, feeds, gstreamer, open_source, run, sources


def test_a_file_keeps_every_frame_in_order(model, clip, tmp_path):
    outputs = Outputs(tmp_path / "new" / "out.mp4", tmp_path / "out.jsonl", tmp_path / "masks")
    summary = run(model, clip, outputs)
    assert (summary.frames, summary.drops) == (25, 0) and "capture to output" in summary.describe()
    assert [(each["frame"], each["time"]) for each in lines(outputs.results)] == [
        (at, round(at / 30, 4)) for at in range(25)
    ]
    for at, (frame, drawn) in enumerate(
        zip(spread_frames(clip), spread_frames(outputs.out), strict=True)
    ):
        mask = model.predict(frame).mask
        np.testing.assert_array_equal(Image.open(outputs.masks / f"{at:06d}.png"), mask)
        expected = frame / 2 + Paint.of(model.labels).colours[mask] / 2
        assert np.median(np.abs(drawn - expected)[:, 100:]) < 15


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".mov", ".ts", ".webm"])
def test_mixed_and_odd_sizes_make_a_playable_file(tiny, tmp_path, suffix):
    folder = write_images(tmp_path / "in", 2, (75, 101))
    cv2.imwrite(str(folder / "10.png"), photos(1, (200, 90))[0])
    outputs = Outputs(tmp_path / f"out{suffix}", tmp_path / "out.jsonl")
    run(tokenrt.load(tiny("ceit", "fp16").folder), folder / "*.png", outputs)
    assert [each.shape for each in spread_frames(outputs.out)] == [(76, 102, 3)] * 3
    assert [each["file"] for each in lines(outputs.results)] == ["0.png", "1.png", "10.png"]


def test_rotation_metadata_is_applied(model, shared, tmp_path):
    run(model, shared / "data" / "video" / "dashcam-rotated.mov", Outputs(tmp_path / "out.mp4"))
    assert [each.shape for each in spread_frames(tmp_path / "out.mp4")] == [(270, 480, 3)] * 25


@pytest.mark.parametrize("rate", [0.0, float("nan"), 90000.0])
def test_a_missing_rate_becomes_a_usual_one(rate):
    assert usable_rate(rate) == 30


def test_outputs_that_would_lose_something_are_refused(model, clip, tmp_path, monkeypatch):
    folder = write_images(tmp_path / "in", 2)
    (tmp_path / "link.mp4").symlink_to(clip)
    (tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[:500])
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    before = sorted(tmp_path.rglob("*"))
    for source, outputs, cause in (
        (clip, Outputs(tmp_path / "link.mp4"), "is the input"),
        (clip, Outputs(results=clip), "is the input"),
        (folder, Outputs(folder), "is the input"),
        (clip, Outputs(masks=folder), "would be overwritten"),
        (clip, Outputs(tmp_path / "out.xyz"), "no codec"),
        (clip, Outputs(tmp_path / "out.png"), "holds one frame"),
        (clip, Outputs(window=True), "no display.*SERVE"),
        (tmp_path / "cut.mp4", Outputs(tmp_path / "out.mp4"), "Cannot read"),
        (tmp_path / "none.mp4", Outputs(), "no file"),
        ("csi://0", Outputs(), "OpenCV with GStreamer"),
        ("/dev/video99", Outputs(), "Cannot open camera"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            run(model, source, outputs)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_failure_leaves_the_earlier_output_whole(model, clip, tmp_path):
    (tmp_path / "out.mp4").write_text("earlier")
    with pytest.raises(ZeroDivisionError):
        run(model, clip, Outputs(tmp_path / "out.mp4"), lambda frame, _: 1 / (5 - frame.index))
    assert (tmp_path / "out.mp4").read_text() == "earlier"
    assert (
        run(model, clip, Outputs(tmp_path / "out.mp4"), lambda frame, _: frame.index < 4).frames
        == 5
    )
    assert (tmp_path / "out.1.mp4").read_text() == "earlier"
    run(model, clip, Outputs(tmp_path / "out.mp4"))
    assert len(times_in(tmp_path / "out.mp4")) == 25 and not (tmp_path / "out.2.mp4").exists()
    run(model, clip, Outputs(tmp_path / "out.mp4"), limit=3)
    assert len(times_in(tmp_path / "out.2.mp4")) == 25


def test_a_live_source_drops_old_frames_and_records_at_real_speed(model, tmp_path):
    slow = Model(model.manifest, FixedAnswer(np.zeros(SIZE), 0.1))
    (tmp_path / "out.mp4").write_text("yesterday's")
    arrivals = []
    summary = run(
        slow,
        moving_scene((90, 160), 90, rate=60),
        Outputs(tmp_path / "out.mp4"),
        lambda frame, _: arrivals.append(frame.arrived),
    )
    assert summary.frames + summary.drops == 90 and summary.drops > summary.frames
    np.testing.assert_allclose(
        times_in(tmp_path / "out.mp4"), np.subtract(arrivals, arrivals[0]), atol=0.002
    )
    assert (tmp_path / "out.1.mp4").read_text() == "yesterday's"


@pytest.fixture
def camera(spawn):
    need("/usr/bin/python3")
    port = free_port()

    def start():
        server = spawn(
            "/usr/bin/python3",
            ROOT / "tests" / "support" / "rtsp_server.py",
            port,
            stdout=subprocess.PIPE,
        )
        if server.stdout.readline() != "ready\n":
            pytest.skip("GStreamer's RTSP server is not installed")
        return server

    return start, f"rtsp://me:hunter2@127.0.0.1:{port}/camera"


def test_an_rtsp_stream_stops_returns_and_is_ended_by_ctrl_c(camera, spawn, bundle, tmp_path):
    start, address = camera
    server, results = start(), tmp_path / "out.jsonl"
    arguments = ("video", bundle, "--source", address, "--out=out.mp4", "--results=out.jsonl")
    video = spawn(
        sys.executable,
        "-m",
        "tokenrt",
        *arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: len(lines(results)) > 10)
    server.kill()
    time.sleep(1.5)
    before = len(lines(results))
    start()
    wait_for(lambda: len(lines(results)) > before + 10)
    video.send_signal(signal.SIGINT)
    said = video.communicate(timeout=60)[0]
    assert video.returncode == 0 and "Lost rtsp://***@127.0.0.1" in said and "p99" in said
    assert "hunter2" not in said + results.read_text()
    assert len(times_in(tmp_path / "out.mp4")) == len(lines(results))


def test_a_stalled_stream_times_out(camera, model, monkeypatch):
    start, address = camera
    server = start()
    monkeypatch.setattr(sources, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(feeds, "TIMEOUT_MS", 1500)
    with pytest.raises(TokenrtError, match="sent no frame"):
        run(model, address, on_result=lambda *_: server.send_signal(signal.SIGSTOP))


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
def test_a_killed_recording_loses_only_its_last_seconds(camera, spawn, bundle, tmp_path, name):
    camera[0]()
    video = spawn(
        sys.executable,
        "-m",
        "tokenrt",
        "video",
        bundle,
        "--source",
        camera[1],
        "--out",
        name,
        "--results=r",
    )
    wait_for(
        lambda: len(seen := lines(tmp_path / "r")) > 1 and seen[-1]["time"] - seen[0]["time"] > 4
    )
    video.kill()
    assert times_in(tmp_path / name)[-1] > 2


def test_a_file_over_http_is_not_live(model, clip, tmp_path):
    run(model, clip, Outputs(tmp_path / "served.mkv"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert run(model, f"http://127.0.0.1:{server.server_port}/served.mkv").frames == 25
        server.shutdown()


def test_passwords_are_hidden_and_addresses_stay_text(cli, bundle):
    for text in (
        "rtsp://me:p@ss/hunter2@host/x",
        "http://host/x?u=me&p=hunter2",
        "me:hunter2@10.0.0.2/stream",
        "rtsp:/me:hunter2@host/x",
        "http://host/?p=hunter2",
        "rtsp://host/user=me&password=hunter2&channel=1",
        "rtspsrc user-pw=ab&hunter2 ! x",
        'rtspsrc user-pw="a hunter2" ! x',
    ):
        assert "hunter2" not in without_secrets(text)
    said = cli(
        "video",
        bundle,
        f"--source=rtsp://me:hunter2@127.0.0.1:{free_port()}/x",
        "--out=o.mp4",
        fails=True,
    )
    assert "Cannot open" in said and "hunter2" not in said
    assert (
        gstreamer.decoder_pipeline('rtsp://host/a" ! filesink location="x', None, True).count("!")
        == 5
    )
    pipeline = gstreamer.csi_pipeline("csi://1?width=1920&height=1080&rate=60&flip=1", None)
    assert (
        "sensor-id=1" in pipeline
        and "nvvidconv interpolation-method=4" in pipeline
        and "framerate=60/1" in pipeline
        and "BGRx,width=1080,height=1920" in pipeline
    )
    for address in ("csi://0 ! filesink", "csi://0?flip=9", "csi://0?fps=30"):
        with pytest.raises(TokenrtError, match="Cannot read"):
            open_source(address)


def test_a_gstreamer_pipeline_through_the_systems_opencv(environment, cli, bundle, tmp_path):
    python = environment("system") / "bin" / "python"
    pipeline = "videotestsrc num-buffers=12 ! video/x-raw,width=322,height=242"
    assert "12 frames, 0 dropped" in cli(
        "video", bundle, "--source", pipeline, "--out=out.mp4", python=python
    )
    frames = list(spread_frames(tmp_path / "out.mp4"))
    assert [each.shape for each in frames] == [(242, 322, 3)] * 12
    red = "videotestsrc num-buffers=1 pattern=red ! video/x-raw,format=RGBA ! appsink name=mine"
    look = "import threading, tokenrt.video as v; "
    look += f"print(*next(v.open_source({red!r}).frames(threading.Event())).image[0, 0, :3])"
    assert subprocess.check_output([python, "-c", look], text=True).split() == ["0", "0", "255"]
    assert "5 frames" in cli(
        "video",
        bundle,
        "--source=videotestsrc is-live=true",
        "--frames=5",
        "--results=r",
        python=python,
    )
    assert "Cannot open csi://0" in cli(
        "video", bundle, "--source=csi://0", "--results=r", python=python, fails=True
    )


ENDLESS_WINDOW = """
import sys, tokenrt
from tokenrt.benchmarks.video import moving_scene
from tokenrt.video import Outputs, run
scene = moving_scene((240, 320), 10**9)
print(run(tokenrt.load(sys.argv[1]), scene, Outputs("o.mp4", window=True)).frames)
"""


def test_the_window_shows_the_picture_and_q_closes_it(spawn, bundle, tmp_path, cli):
    screen = spawn(
        need("Xvfb"),
        "-displayfd",
        "1",
        "-screen",
        "0",
        "800x600x24",
        "-noreset",
        stdout=subprocess.PIPE,
    )
    settings = os.environ | {"DISPLAY": f":{screen.stdout.readline().strip()}"}
    # The source never ends, so the window stays up however long the screen takes to read.
    clip = write_clip(tmp_path / "clip.mp4", (240, 320), 25)
    command = (sys.executable, "-c", ENDLESS_WINDOW, bundle)
    video = spawn(*command, env=settings, stdout=subprocess.PIPE)

    def xdotool(*arguments):
        return subprocess.run(
            [need("xdotool"), *arguments], env=settings, capture_output=True, text=True
        ).stdout

    window = wait_for(lambda: xdotool("search", "--onlyvisible", "--name", "^tokenrt$")).split()[0]
    wait_for(
        lambda: (
            np.asarray(ImageGrab.grab(xdisplay=settings["DISPLAY"]).convert("HSV"))[..., 1].mean()
            > 5
        )
    )
    xdotool("mousemove", "--window", window, "50", "50", "windowfocus", window)
    wait_for(lambda: xdotool("key", "q") or video.poll() is not None)
    assert video.returncode == 0 and int(video.stdout.read()) > 0
    screen.kill()
    screen.wait()
    assert "Cannot open a window" in cli(
        "video", bundle, "--source", clip, env=settings, fails=True
    )
