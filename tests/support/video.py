"""What the video tests share."""

import json
import shutil
import socket
import time

import av
import pytest


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def lines(path):
    return [json.loads(each) for each in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def times_in(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]
