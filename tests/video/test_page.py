"""The live page, in Chromium."""

import http.client
import os
import signal
import sys
import threading
from dataclasses import replace

import cv2
import pytest
from playwright.sync_api import expect

from tests.support.networks import photos
from tests.support.video import free_port, wait_for
from tokenrt.benchmarks.video import moving_scene, write_clip
from tokenrt.model import Model
from tokenrt.video import Outputs, run

expect.set_options(timeout=30_000)


@pytest.fixture
def port():
    return free_port()


def get(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse()
    except ConnectionError:
        return None


@pytest.fixture
def visit(browser, port):
    with browser.new_context(viewport={"width": 390, "height": 800}) as phone:

        def open_page():
            wait_for(lambda: get(port, "/"))
            (page := phone.new_page()).goto(f"http://127.0.0.1:{port}/?from=a-bookmark")
            return page

        yield open_page


@pytest.fixture
def serve(spawn, bundle, port):
    def start(source, *more):
        command = ("video", bundle, "--source", source, "--serve", port, *more)
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        return spawn(sys.executable, "-m", "tokenrt", *command, preexec_fn=restore)

    return start


def wait_for_pictures(page, count=1):
    page.wait_for_function(f"[...document.images].filter(i => i.naturalWidth).length == {count}")


def test_eight_cameras_at_a_phones_width_and_one_falls_silent(model, port, visit):
    done, sending = threading.Event(), threading.Event()
    sending.set()
    scenes = [replace(moving_scene((90, 160), 10**6, 5), name=f"cam{at}") for at in range(8)]

    def faltering(stop, frames=scenes[7].frames):
        yield from (each for each in frames(stop) if sending.is_set())

    scenes[7] = replace(scenes[7], name="<b>rtsp://" + "long" * 30, frames=faltering)
    marked = Model(replace(model.manifest, labels=[f"<i>{each}" for each in "abcd"]), model.backend)
    settings = (marked, scenes, Outputs(serve=port), lambda *_: not done.is_set())
    (loop := threading.Thread(target=run, args=settings)).start()
    try:
        wait_for_pictures(page := visit(), 8)
        last = page.locator("section").last
        expect(last).to_contain_text("<b>rtsp://long")
        expect(last).to_contain_text("frames/s")
        expect(last.locator("li").first).to_contain_text("<i>")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("getComputedStyle(document.querySelector('li')).fontSize") == "16px"
        sending.clear()
        expect(last).to_contain_text("No signal · frame 3 s old")
        expect(last).not_to_contain_text("frames/s")
        expect(page.locator("section").first).to_contain_text("Live")
        sending.set()
        expect(last).to_contain_text("Live")
        assert get(port, "/picture", Host="elsewhere.example").status == 403
        assert get(port, "/picture?source=8").status == 404
    finally:
        done.set()
        loop.join()


def test_a_kill_a_restart_and_the_end_of_a_video(serve, visit, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")  # a video cannot end until its results are read
    video = serve(write_clip(tmp_path / "first.mp4", (90, 160), 30), "--results", gate)
    wait_for_pictures(page := visit())
    expect(section := page.locator("section")).to_contain_text("Playing")
    video.kill()
    expect(section).to_contain_text("not answering")
    expect(section).not_to_contain_text("frames/s")
    video = serve(write_clip(tmp_path / "short.mp4", (60, 80), 30), "--results", gate)
    expect(section).to_contain_text("short.mp4")
    assert len(gate.read_text().splitlines()) == 30 and video.wait(60) == 0
    page.wait_for_timeout(2500)
    expect(section).to_contain_text("Ended")
    assert page.evaluate("document.images[0].naturalWidth") == 80


def test_a_single_image_stays_up(serve, visit, tmp_path):
    cv2.imwrite(str(tmp_path / "one.png"), photos(1)[0])
    video = serve("one.png")
    wait_for_pictures(page := visit())
    page.wait_for_timeout(2000)
    expect(page.locator("section")).to_contain_text("A single image")
    video.send_signal(signal.SIGINT)
    assert video.wait(20) == 0
