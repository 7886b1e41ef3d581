"""Calls in a process of their own."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from tokenrt.utils import subprocesses
from tokenrt.utils.subprocesses import ChildError, in_child


def test_a_child_gives_its_result_or_says_how_it_ended():
    assert in_child(partial(divmod, 7, 2)) == (3, 1)
    with pytest.raises(ChildError, match="status -9"):
        in_child(partial(signal.raise_signal, signal.SIGKILL))
    with pytest.raises(ChildError, match="No such file"):
        in_child(partial(os.stat, "/no/such/file"))
    with pytest.raises(ChildError, match="did not finish"):
        in_child(partial(time.sleep, 60), 0.5)
    marking = f"import {subprocesses.__name__} as c, os; c.mark('this'); os.abort()"
    with pytest.raises(ChildError) as caught:
        in_child(partial(exec, marking))
    assert caught.value.last_mark == "this"


def test_a_child_that_does_not_mark_again_in_time_has_hung_and_what_it_tells_is_said(capsys):
    code = f"import {subprocesses.__name__} as c, time; c.tell('one'); c.mark('this', 0.3); "
    with pytest.raises(ChildError, match="it hung") as caught:
        in_child(partial(exec, code + "time.sleep(60)"))
    assert caught.value.last_mark == "this" and capsys.readouterr().err == "one\n"
    in_child(partial(exec, code + "c.mark(None); time.sleep(0.6)"))


def test_a_child_of_a_daemon_thread_ends_with_its_parent():
    child = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    parent = f"""
import sys, threading, functools, {subprocesses.__name__} as c
threading.Thread(target=c.in_child, args=[functools.partial(exec, {child!r})], daemon=True).start()
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", parent], **pipes) as process:
        assert int(process.stdout.readline())
        process.communicate(timeout=20)  # the pipe closes only once the child has gone too
