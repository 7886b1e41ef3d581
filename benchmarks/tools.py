"""The commands themselves, each as a new process, on small and large inputs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tokenrt.benchmarks.video import write_clip
from tokenrt.utils.tables import Table

FIRST_RESULT = (
    "import numpy, tokenrt; "
    "tokenrt.load('engines/{}-int8', 'cpu').predict(numpy.zeros((720, 1280, 3), 'uint8'))"
)
COMMANDS = (
    "--help",
    "export --model ceit_t",
    "rewrite --model ceit_t",
    "engine --model ceit_t --precision int8",
    "engine --model ceit_t --precision int8",
    "engine --model vt_fpn_r18 --precision int8",
    "engine --model vt_fpn_r18 --size 1056x1920 --target orin --out large",
    "calibrate --model vt_r18 --calib 50.mp4",
    "report engines/ceit_t-int8 --data 50.mp4",
    "report engines/ceit_t-int8 --data 500.mp4",
    "video engines/ceit_t-int8 --source 500.mp4 --out out.mp4",
)


def tables() -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        for frames in (50, 500):
            write_clip(Path(folder, f"{frames}.mp4"), (360, 640), frames)
        environment = os.environ | {"TRITON_CACHE_DIR": f"{folder}/triton"}

        def timed(title: str, *arguments: str) -> dict[str, object]:
            command = [sys.executable, *arguments]
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
            return {"command": title, "seconds": time.perf_counter() - start}

        rows = [timed(f"tokenrt {each}", "-m", "tokenrt", *each.split()) for each in COMMANDS]
        for model in ("ceit_t", "vt_fpn_r18"):
            rows.append(timed(f"{model}: start to first result", "-c", FIRST_RESULT.format(model)))
    method = "Run once each, in this order, from empty caches. The videos have 50 and 500 frames."
    yield Table("The tools", method, rows)
