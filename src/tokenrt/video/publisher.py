"""Publishes H.264 to an RTSP server, from a process of its own.

PyAV holds Python's global lock while it connects and disconnects, so in this process a server that
does not answer would stop every camera.
"""

import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.result import Result
from tokenrt.utils.urls import without_secrets
from tokenrt.video.frames import Frame, Source
from tokenrt.video.outlet import Destination, Outlet
from tokenrt.video.recorder import Recorder
from tokenrt.video.summary import Summary


def rtsp_destination(address: str, rate: float) -> Destination:
    publisher = Publisher(address, rate)
    return Destination(
        publisher.name,
        lambda _: publisher,
        takes_pictures=True,
        is_stream=True,
        can_reopen=True,
        release=publisher.close,
    )


class Publisher:
    """A write that fails raises, and the next one connects again."""

    def __init__(self, address: str, rate: float) -> None:
        self.name, self._address, self._rate = without_secrets(address), address, rate
        self._process: subprocess.Popen[bytes] | None = None

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        process = self._process = self._process or _start_child()
        assert process.stdin and process.stdout
        try:
            request = self._address, self._rate, replace(frame, image=picture)
            pickle.dump(request, process.stdin, protocol=5)
            process.stdin.flush()
            problem = pickle.load(process.stdout)
        except (OSError, EOFError):
            self.close()
            problem = f"Cannot publish to {self.name}: its process ended."
        if problem:
            raise TokenrtError(problem)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(subprocess.TimeoutExpired, OSError):
                process.communicate(timeout=2)
            process.kill()
            process.wait()


def _start_child() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as publisher; publisher.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",  # so that no file of the user shadows a module
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for the parent; the child ends with its input
    )


class FilePublisher:
    """Publishes a file at its real speed. While the server is away, frames are skipped."""

    def __init__(self, destination: Destination) -> None:
        self._outlet, self._epoch = Outlet(destination, Summary()), 0.0

    def write(self, frame: Frame, result: Result, picture: np.ndarray) -> None:
        self._epoch = self._epoch or time.perf_counter() - frame.time
        time.sleep(max(0, self._epoch + frame.time - time.perf_counter()))
        self._outlet.write(replace(frame, arrived=time.perf_counter()), result, picture)

    def close(self) -> None:
        self._outlet.finish()
        self._outlet.raise_failure()


def serve() -> None:
    """The child. It answers each frame with None, or with why it could not be sent."""
    recorder: Recorder | None = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        address, rate, frame = pickle.load(sys.stdin.buffer)
        source = Source("", lambda _: iter(()), live=True, rate=rate)
        recorder, problem = recorder or Recorder(address, ".rtsp", source), None
        try:
            recorder.record(frame, frame.image)
        except TokenrtError as error:
            with suppress(TokenrtError):
                recorder.close()
            recorder, problem = None, str(error)
        pickle.dump(problem, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    if recorder:
        recorder.close()
