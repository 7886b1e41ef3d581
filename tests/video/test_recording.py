"""The service keeps recording, whatever its readers, its cameras and its disk do."""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tokenrt
from tests.support.networks import SIZE, write_images
from tests.support.video import lines, need, times_in, wait_for
from tokenrt import TokenrtError
from tokenrt.benchmarks.video import FixedAnswer, moving_scene
from tokenrt.model import Model
from tokenrt.video import Outputs, run, sources
from tokenrt.video.feeds import Feed

VIDEO = [sys.executable, "-m", "tokenrt", "video"]


def taking(seconds, model):
    return Model(model.manifest, FixedAnswer(np.eye(*SIZE), seconds))


def camera(count, rate=50):
    return moving_scene((90, 160), count, rate)


@pytest.fixture
def mute_port():
    """A server that accepts connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_results_reach_a_socket_and_share_a_log_file(bundle, clip, tmp_path):
    command = [*VIDEO, bundle, "--source", clip, "--results=-"]
    with (tmp_path / "log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run(command, stdout=theirs, check=True)
        theirs.close()
        for text in ((tmp_path / "log").read_text(), ours.makefile().read()):
            records = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
            assert [each["frame"] for each in records] == list(range(25))


def test_masks_on_standard_output_are_a_stream_that_ffmpeg_reads(bundle, model, clip, tmp_path):
    command = [*VIDEO, bundle, f"--source=door={clip}", "--masks=-"]
    stream = subprocess.check_output(command, cwd=tmp_path)
    magic, comment, size, largest, _ = stream.split(b"\n", 4)
    assert (magic, size, largest) == (b"P5", b"160 90", b"255")
    made_by = {"bundle": model.manifest.id, "tokenrt": tokenrt.__version__}
    assert json.loads(comment[1:]) == {"source": "door", "frame": 0, "time": 0.0, **made_by}
    reader = [need("ffmpeg"), *["-v", "error", "-f", "pgm_pipe", "-i", "-", "-f", "rawvideo", "-"]]
    masks = np.frombuffer(subprocess.check_output(reader, input=stream), np.uint8)
    masks = masks.reshape(-1, 90, 160)
    with sources.open_source(clip) as source:
        np.testing.assert_array_equal(masks, [model.predict(each.image).mask for each in source])
    assert not (tmp_path / "-").exists()


def test_outputs_that_stall_lose_only_their_own_records(bundle, spawn, mute_port, tmp_path):
    """Standard error is the same stalled pipe, and the masks' pipe has no reader at all."""
    os.mkfifo(tmp_path / "nobody")
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    script = f"""
import sys, tokenrt.cli, tokenrt.cli.video, tokenrt.video.sources
from tokenrt.benchmarks.video import moving_scene
tokenrt.cli.video.LAST_WORDS_SECONDS = 1
tokenrt.video.sources._open = lambda *_: moving_scene((90, 160), 10**6, 50)
sys.argv[1:] = ["video", {str(bundle)!r}, "--results=-", "--masks=nobody", "--out=o.mp4"]
tokenrt.cli.main()
"""
    service = spawn(sys.executable, "-c", script, stdout=writing, stderr=writing)
    wait_for((tmp_path / "o.mp4").exists)
    time.sleep(4)
    service.terminate()
    assert service.wait(20)
    assert times_in(tmp_path / "o.mp4")[-1] > 3.5
    os.close(reading), os.close(writing)


def test_a_stall_is_counted_and_the_output_goes_on_afterwards(model, tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    got = []
    reader = threading.Timer(2.6, lambda: got.extend(pipe.read_text().splitlines()))
    reader.start()
    summary = run(taking(0, model), camera(300, 100), Outputs(tmp_path / "o.mp4", pipe))
    reader.join()
    lost = summary.unwritten[str(pipe)]
    assert lost > 0 and len(got) + lost == summary.frames > 150
    assert f"{lost} not written to {pipe}" in summary.describe()
    assert f"{pipe} has stalled" in capsys.readouterr().err


def test_an_output_that_fails_stops_no_other_and_fails_the_run(model, tmp_path):
    with pytest.raises(TokenrtError, match="Cannot write /dev/full: No space"):
        run(taking(0, model), camera(30), Outputs(tmp_path / "o.mp4", "/dev/full"))
    assert times_in(tmp_path / "o.mp4")[-1] > 0.4
    with pytest.raises(TokenrtError, match="No space"):  # with no output left, it ends at once
        run(taking(0, model), camera(10**6), Outputs(results="/dev/full"))


def test_a_server_that_never_answers_holds_up_no_frame(model, mute_port):
    seen = []
    outputs = Outputs(f"rtsp://127.0.0.1:{mute_port}/out")
    with pytest.raises(TokenrtError, match=r"stalled|Cannot publish"):
        run(taking(0, model), camera(150), outputs, lambda *_: seen.append(time.monotonic()))
    assert len(seen) > 75 and np.diff(seen).max() < 2


def test_a_camera_that_hangs_while_opening_delays_no_other(model, clip, monkeypatch):
    released, connect = threading.Event(), sources.open_network

    def hanging(address, resolution):
        assert released.wait(5), "the other source was kept waiting"
        return connect(f"file:{clip}", resolution)

    monkeypatch.setattr(sources, "open_network", hanging)
    summaries = run(taking(0.01, model), ["http://camera/", clip], None, lambda *_: released.set())
    assert [each.frames for each in summaries] == [25, 25]  # it turned out to be a file


@pytest.fixture
def bursts(monkeypatch):
    """Makes `http://camera/` a stream of 20 frames a second, sent so many at a time."""

    def serve(*lengths, has_time_stamps=True):
        def pictures():
            start, sent = time.monotonic(), 0
            for length in lengths:
                for at in range(sent, sent := sent + length):
                    yield np.full((48, 80, 3), at % 256, np.uint8), at / 20
                time.sleep(
                    max(0, start + (sent - lengths[0] + lengths[-1]) / 20 - time.monotonic())
                )

        feed = Feed(pictures(), lambda: None, 20, None)
        vars(feed)["has_time_stamps"] = has_time_stamps
        feeds = iter([feed])
        monkeypatch.setattr(sources, "open_network", lambda *_: next(feeds, None))
        return sum(lengths)

    return serve


def test_a_model_that_keeps_up_sees_every_frame_of_a_burst(model, bursts, tmp_path):
    count, outputs = bursts(30, 15, 15), Outputs(tmp_path / "o.mp4", tmp_path / "r.jsonl")
    run(taking(0.01, model), "http://camera/", outputs, lambda frame, _: frame.index < count - 1)
    assert len(lines(outputs.results)) >= 0.9 * count
    assert np.median(np.diff(times_in(outputs.out))) == pytest.approx(0.05, abs=0.001)


def test_bursts_with_no_time_stamps_are_kept_once_the_first_has_shown_their_rate(model, bursts):
    count, seen = bursts(15, 15, 15, has_time_stamps=False), []
    run(
        taking(0.01, model),
        "http://camera/",
        None,
        lambda f, _: seen.append(1) or f.index < count - 1,
    )
    assert len(seen) >= 28


def test_a_disk_that_deleting_does_not_free_keeps_its_recordings(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    for at in range(1, 101):
        (tmp_path / f"r.segment-{at:06d}.jsonl").write_bytes(bytes(5000))
    run(model, moving_scene((48, 80), 60), Outputs(results=tmp_path / "r.jsonl", keep=10**9))
    assert len(list(tmp_path.iterdir())) > 85


def test_a_reader_that_stalls_does_not_hold_up_the_stop_of_a_file(bundle, spawn, clip):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    service = spawn(*VIDEO, bundle, "--source", clip, "--masks=-", stdout=writing)
    os.read(reading, 1)
    time.sleep(0.5)
    assert service.poll() is None  # a descriptor that does not block is waited for all the same
    service.terminate()
    assert service.wait(15)
    os.close(reading), os.close(writing)


def test_a_model_that_does_not_keep_up_skips_a_backlog(model, bursts):
    count, seen = bursts(400, 1), []
    run(
        taking(0.2, model),
        "http://camera/",
        None,
        lambda f, _: seen.append(1) or f.index < count - 2,
    )
    assert len(seen) < 15  # at the stream's own speed, the backlog would take 100 turns


def test_keep_stays_within_the_disk_and_a_restart_recovers(model, tmp_path, monkeypatch, capsys):
    def used():
        return sum(each.stat().st_size for each in tmp_path.glob("o.*"))

    def usage(_):
        return shutil._ntuple_diskusage(4_000_000, used(), max(0, 4_000_000 - used()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    for at in range(1, 9):
        (tmp_path / f"o.segment-{at:06d}.mp4").write_bytes(bytes(500_000))
    run(model, moving_scene((360, 640), 400), Outputs(tmp_path / "o.mp4", keep=10**9))
    assert 2_000_000 < used() < 4_000_000 and not (tmp_path / "o.segment-000001.mp4").exists()
    assert times_in(max(tmp_path.glob("o.*"))) and "less than KEEP" in capsys.readouterr().err


@pytest.mark.parametrize("named", [False, True])
def test_keep_deletes_only_what_was_written(model, tmp_path, named):
    source = (
        write_images(tmp_path / "in", 40, (300, 400)) if named else moving_scene((300, 400), 40)
    )
    outputs = Outputs(tmp_path / "frames", keep=10**6)
    run(model, source, outputs, limit=2)
    first = tmp_path / "frames" / "segment-000001"
    mine = [first / name for name in ("000001.png", "20260104.jpg", "notes/000001.jpg")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for _ in range(2):
        run(model, source, outputs)
    assert sorted(path for path in first.rglob("[!.]*") if path.is_file()) == sorted(mine)
    assert not (tmp_path / "frames" / "segment-000002").exists()


def test_starting_lists_the_segments_once_however_many_sources_there_are(
    model, tmp_path, monkeypatch
):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(Path(path)) or listdir(path))
    cameras = [replace(moving_scene((48, 80), 1), name=f"c{at}", count=None) for at in range(8)]
    run(model, cameras, Outputs(tmp_path / "o.mp4", tmp_path / "r.jsonl", keep=10**9))
    assert listed.count(tmp_path) == 1


def test_a_resolution_is_width_by_height(cli, bundle, clip):
    said = cli("video", bundle, "--source", clip, "--results=r", "--resolution=720p", fails=True)
    assert "RESOLUTION is '720p'; write width x height" in said
