"""`make simulate`."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def simulate(bundle, board):
    command = ["make", "-s", "-o", f"{sys.prefix}/.ready", "simulate", f"VENV={sys.prefix}"]
    options = [f"BUNDLE={bundle.folder}", f"BOARD={board}"]
    return subprocess.run(command + options, cwd=ROOT, capture_output=True, text=True)


def test_it_gives_each_layers_time_for_a_board_that_the_bundle_has_no_kernels_for(tiny):
    bundle, totals = tiny("segmenter", "fp16", plugins="auto", target="thor", batch=2), {}
    for board in ("orin-nano", "agx-orin"):
        done = simulate(bundle, board)
        assert done.returncode == 0, done.stderr
        layers = dict(re.findall(r"^\| (\S+) .* \| ([\d.]+) +\|", done.stdout, re.MULTILINE))
        totals[board] = float(re.search(r"Simulated, not measured: (\d+) us", done.stdout)[1])
        assert {"stem.0", "block", "head"} <= layers.keys()
        assert sum(map(float, layers.values())) == pytest.approx(totals[board], abs=1)
        assert "median error" in done.stdout and "tint adds" in done.stdout
    assert totals["agx-orin"] < totals["orin-nano"]


@pytest.mark.parametrize(
    ("name", "board", "cause"),
    [
        ("segmenter", "thor", "no time model of thor"),
        ("segmenter", "nano", "no board 'nano'"),
        ("ceit", "orin-nano", "no kernel for stem.0"),
    ],
)
def test_it_says_why_it_cannot(tiny, name, board, cause):
    done = simulate(tiny(name, "fp16"), board)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr
