"""Many cameras, for a long time: batches, segments, RTSP out, and the unit."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

from tests.support import ROOT
from tests.support.video import free_port, lines, need, times_in, wait_for
from tokenrt import TokenrtError
from tokenrt.data.videos import spread_frames
from tokenrt.model import Model
from tokenrt.video import Frame, Outputs, Source, open_source, run
from tokenrt.video.publisher import Publisher


def flat(name, level, count, live=False, grain=0):
    """A camera that sees one grey."""

    def frames(stop):
        random = np.random.default_rng(level)
        for at in range(count):
            if live and stop.wait(0.05 - time.time() % 0.05):  # all on the same ticks
                return
            image = level + random.integers(0, grain + 1, (90, 160, 3), np.uint8)
            yield Frame(image, at, at / 20)

    return Source(name, frames, live, 20, None if live else count)


@pytest.fixture
def by_grey(model):
    """Its class is a frame's grey level over 64. `backend.batches` lists what it was given."""

    def answer(images, names):
        backend.batches.append(len(images))
        return {"mask": images[..., 0] // 64}

    backend = SimpleNamespace(name="by grey", outputs=["mask"], run=answer, batches=[])
    return Model(replace(model.manifest, batch=4), backend)


@pytest.fixture
def rtsp_server(spawn, environment, tmp_path):
    port = free_port()
    others = "".join(f"{each}: no\n" for each in ("rtmp", "hls", "webrtc", "srt"))
    (tmp_path / "server.yml").write_text(
        f"logLevel: error\nrtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n{others}"
        "paths:\n  all_others:\n"
    )
    program = environment("mediamtx") / "bin" / "mediamtx"
    return lambda: spawn(program, "server.yml"), f"rtsp://me:hunter2@127.0.0.1:{port}"


def test_cameras_share_batches_and_each_gets_its_own_answers(by_grey, tmp_path):
    cameras = [flat(name, 64 * at + 20, 30, live=True) for at, name in enumerate("abc")]
    outputs = Outputs(tmp_path / "o.mp4", tmp_path / "r.jsonl", tmp_path / "m")
    summaries = run(by_grey, [*cameras, flat("rtsp://x", 220, 9)], outputs)
    assert [each.source for each in summaries] == ["a", "b", "c", "rtsp://x"]
    assert 2 <= max(by_grey.backend.batches) <= 4 and summaries[3].frames == 9
    for at, (key, summary) in enumerate(zip("abc4", summaries, strict=True)):
        written = lines(tmp_path / f"r-{key}.jsonl")
        assert {(x["source"], x["classes"][0]["label"]) for x in written} == {
            (summary.source, f"class {at}")
        }
        counts = (
            len(times_in(tmp_path / f"o-{key}.mp4")),
            len(list((tmp_path / "m" / key).iterdir())),
        )
        assert counts == (len(written),) * 2 == (summary.frames,) * 2


def test_a_dead_camera_or_a_blocked_writer_stalls_no_other(by_grey, tmp_path, capsys):
    os.mkfifo(tmp_path / "blocked")
    seen, gone = [], open_source(f"rtsp://127.0.0.1:{free_port()}/x", retry=0.1, wait=True)
    mute = Source("mute", lambda stop: iter(lambda: stop.wait(), True), live=True)
    done = lambda frame, _: seen.append(frame.source) or seen.count("good") < 40  # noqa: E731
    summaries = run(by_grey, [gone, mute, flat("good", 0, 99, live=True)], on_result=done)
    assert [each.frames for each in summaries] == [0, 0, 40]
    assert (
        "sent no frame" in str(summaries[0].failure) and "others go on" in capsys.readouterr().err
    )

    def unblock(frame, _):
        if (frame.source, frame.index) == ("good", 49):
            threading.Thread(target=(tmp_path / "blocked").read_bytes, daemon=True).start()

    class Split(Outputs):
        def of_each(self, sources):
            return [Outputs(results=tmp_path / "blocked"), Outputs()]

    summaries = run(by_grey, [flat("stuck", 0, 20), flat("good", 0, 50)], Split(), unblock)
    assert [each.frames for each in summaries] == [20, 50]


def test_the_command_and_make_take_several_sources(cli, bundle, clip, tmp_path):
    said = cli("video", bundle, f"--source={clip}", f"--source=rear={clip}", "--results=-")
    assert said.count('"source": "rear"') == 25 and f"{clip}: 25 frames" in said
    command = ["make", "-n", "-C", ROOT, "video", "SOURCE2=b", "SOURCE10=c", "SOURCE=a", "KEEP=1GB"]
    flags = subprocess.check_output(command, text=True).split()
    assert [each for each in flags if each.startswith("--source")] == [
        f'--source="$TOKENRT_SOURCE{each}"' for each in ("", 2, 10)
    ]
    for option, cause in (
        ("--keep=20", "20GB"),
        ("--segment=soon", "10m"),
        ("--retry=x", "forever"),
    ):
        assert cause in cli("video", bundle, f"--source={clip}", "--results=r", option, fails=True)


def test_segments_hold_every_frame_and_go_on_after_a_restart(by_grey, tmp_path):
    outputs = Outputs(tmp_path / "o.mp4", tmp_path / "r.jsonl", tmp_path / "m", segment=1)
    for _ in range(2):
        run(by_grey, flat("a", 0, 50), outputs)
    expected = [20, 20, 10] * 2
    assert [len(times_in(each)) for each in sorted(tmp_path.glob("o.segment-*"))] == expected
    assert [len(lines(each)) for each in sorted(tmp_path.glob("r.segment-*"))] == expected
    assert [len(list(each.iterdir())) for each in sorted((tmp_path / "m").iterdir())] == expected


def disk_used(folder):
    sizes = 0
    for each in folder.rglob("*"):
        try:
            sizes += each.stat().st_size * each.is_file()
        except FileNotFoundError:
            continue
    return sizes


def test_keep_deletes_only_the_oldest_segments(by_grey, tmp_path):
    (tmp_path / "o-a.1.mp4").write_text("someone's")
    outputs, sizes = Outputs(tmp_path / "o.mp4", keep=10**6), []
    for _ in range(2):
        cameras = [flat(name, 0, 400, grain=60) for name in "ab"]
        run(by_grey, cameras, outputs, lambda *_: sizes.append(disk_used(tmp_path)))
    numbers = sorted(int(each.stem[-6:]) for each in tmp_path.glob("o-a.segment-*"))
    assert numbers[0] > 3 and numbers == list(range(numbers[0], numbers[-1] + 1))
    assert 0.7e6 < max(sizes) <= 1e6 and (tmp_path / "o-a.1.mp4").exists()


def test_masks_restart_as_out_does(by_grey, tmp_path):
    for count in (3, 2):
        run(by_grey, flat("a", 0, count, live=True), Outputs(masks=tmp_path / "m"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m", "m.1"]
    assert max((tmp_path / "m.1").iterdir()).name == "000002.png"
    assert max((tmp_path / "m").iterdir()).name == "000001.png"


def watch(address):
    try:
        with av.open(address, options={"rtsp_transport": "tcp"}, timeout=10) as container:
            frame = next(container.decode(video=0))
            return container.streams.video[0].codec_context.name, frame.to_ndarray(format="bgr24")
    except av.FFmpegError:
        return None


def test_rtsp_out_is_read_back_from_a_server_that_starts_late_and_restarts(
    by_grey, rtsp_server, capsys
):
    (start, address), done = rtsp_server, threading.Event()

    def stripe(picture, *_):
        picture[:, 100:] = (0, 0, 255)

    settings = (
        by_grey,
        flat("a", 0, 10**4, True),
        Outputs(f"{address}/out"),
        lambda *_: not done.is_set(),
    )
    (loop := threading.Thread(target=run, args=settings, kwargs={"draw": stripe})).start()
    try:
        for _ in range(2):
            time.sleep(0.5)
            server = start()
            codec, picture = wait_for(lambda: watch(f"{address}/out"))
            assert codec == "h264" and np.abs(picture[45, 130] - (0, 0, 255)).max() < 12
            server.kill()
            server.wait()
    finally:
        done.set()
        loop.join()
    with pytest.raises(TokenrtError, match=r"Cannot publish to rtsp://\*\*\*@127"):
        run(by_grey, flat("a", 0, 9), Outputs(f"{address}/out"))
    assert "hunter2" not in capsys.readouterr().err + repr(settings[2])


def test_the_unit_is_valid_and_its_options_are_the_commands(cli):
    unit = ROOT / "deploy" / "tokenrt.service"
    done = subprocess.run([need("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    offered = cli("video", "--help")
    assert all(f"{word} " in offered for word in unit.read_text().split() if word.startswith("--"))


@pytest.mark.slow
def test_four_cameras_for_ten_minutes(rtsp_server, spawn, tiny, tmp_path):
    """Each camera has its own width and grey. The third stops for a minute."""
    (start, address), running, done = rtsp_server, threading.Event(), threading.Event()
    start(), running.set()

    def film(at):
        random = np.random.default_rng(at)
        while not done.is_set():
            with closing(Publisher(f"{address}/{at}", 20)) as publisher, suppress(TokenrtError):
                while (at != 2 or running.is_set()) and not done.wait(0.1):
                    image = 50 * at + random.integers(0, 40, (96, 128 + 16 * at, 3), np.uint8)
                    publisher.write(Frame(image, 0, 0), None, image)
            running.wait()

    for at in range(4):
        threading.Thread(target=film, args=(at,), daemon=True).start()
    folder = tiny("vt", "fp16", batch=4).folder
    command = ["video", folder, *(f"--source=c{at}={address}/{at}" for at in range(4))]
    command += [
        "--out=d/o.mp4",
        "--results=d/r.jsonl",
        "--opacity=0",
        "--segment=20s",
        "--keep=20MB",
        "--retry=forever",
    ]
    video = spawn(sys.executable, "-m", "tokenrt", *command, stdout=subprocess.PIPE)
    begun, memory, disk = time.time(), {}, []
    while (elapsed := time.time() - begun) < 600:
        running.clear() if 200 < elapsed < 270 else running.set()
        pages = int(Path(f"/proc/{video.pid}/statm").read_text().split()[1])
        memory[int(elapsed // 60)] = round(pages * 4096 / 1e6, 1)
        disk.append(disk_used(tmp_path / "d"))
        time.sleep(0.25)
    video.terminate()
    said = video.communicate(timeout=60)[0]
    done.set()
    print(said, "MB in each minute:", memory, "most on disk:", max(disk))
    assert video.returncode == 0 and 15e6 < max(disk) <= 20e6 and memory[9] < memory[4] + 5
    for at in range(4):
        results = [x for path in sorted(tmp_path.glob(f"d/r-c{at}.*")) for x in lines(path)]
        assert {each["source"] for each in results} == {f"c{at}"} and results[-1][
            "time"
        ] > begun + 595
        for frame in (x for path in tmp_path.glob(f"d/o-c{at}.*") for x in spread_frames(path)):
            assert frame.shape[1] == 128 + 16 * at and abs(frame[:, -20:].mean() - 50 * at - 20) < 8
        frames = int(said.split(f"c{at}: ")[1].split()[0])
        assert (4500 < frames < 5500) if at == 2 else frames > 5600
