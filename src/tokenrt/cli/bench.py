"""`make bench`: every section that this machine can run, as tables and JSON."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tokenrt
from tokenrt.bundle import open_bundle
from tokenrt.cuda.gpu import find_gpu, gpu_present
from tokenrt.engine.layer_times import layer_table
from tokenrt.errors import TokenrtError
from tokenrt.utils.console import say
from tokenrt.utils.files import check_not_inputs, claiming, is_stream, write_whole
from tokenrt.utils.tables import Table
from tokenrt.utils.timing import measure

Section = Callable[[], Iterable[Table]]
PACKAGES = re.compile(
    r"torch|triton|tensorrt(.rtx)?|onnxruntime|numpy|opencv-python.*|av|nvidia-modelopt"
)


def run_benchmarks(folders: Sequence[Path], only: str | None, backend: str, out: Path) -> None:
    check_not_inputs([out], (path for each in folders for path in open_bundle(each).paths))
    sections: dict[str, Section] = {}
    if folders:
        sections["bundles"] = partial(_time_bundles, folders, backend)
    if folders and backend not in ("cpu", "interpreter") and gpu_present():
        sections["layers"] = lambda: (layer_table(open_bundle(each), backend) for each in folders)
    if find_spec("torch") and (only or not folders):
        from tokenrt.benchmarks import SECTIONS

        sections |= SECTIONS
    names = only.split(",") if only else list(sections)
    if not sections:
        raise TokenrtError("Give a bundle to time. The peers need tokenrt's `host` extra.")
    if unknown := set(names) - set(sections):
        raise TokenrtError(
            f"There is no section {unknown.pop()!r}. Choose from {', '.join(sections)}."
        )
    publish((table for name in names for table in sections[name]()), out)


def publish(tables: Iterable[Table], out: Path) -> None:
    """Each table is saved as it arrives, so a run that is cut short keeps what it has."""
    machine, done, page = describe_machine(), list[Table](), out.with_suffix(".md")
    header = ", ".join(f"{name} {value}" for name, value in machine.items()) + "\n"
    if page == out or (page.is_file() and not page.read_bytes().startswith(b"CPU ")):
        raise TokenrtError(f"The tables would replace {page}. Give another OUT, ending in .json.")

    def save_json() -> None:
        content = {"machine": machine, "tables": list(map(asdict, done))}
        write_whole(out, json.dumps(content, indent=1))

    show = say if (streamed := is_stream(out)) else partial(print, flush=True)
    with claiming(out):
        show(header)
        for table in tables:
            done.append(table)
            show(table.markdown())
            if not streamed:
                save_json()
                write_whole(page, "\n".join([header, *(each.markdown() for each in done)]))
        if streamed:
            save_json()


def describe_machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        each.name: each.version for each in distributions() if PACKAGES.fullmatch(each.name)
    }
    return {
        "CPU": f"{model[1] if model else platform.machine()} x{len(os.sched_getaffinity(0))}",
        "GPU": find_gpu().name if gpu_present() else "none",
        "Python": platform.python_version(),
        **dict(sorted(versions.items())),
    }


def _time_bundles(folders: Sequence[Path], backend: str) -> Iterator[Table]:
    rows = []
    frame = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)
    for folder in folders:
        model = tokenrt.load(folder, backend)
        for batch in sorted({1, model.manifest.batch}):
            images = np.stack([model.prepare(frame)] * batch)
            runs = partial(model.infer, images), partial(model.predict_batch, [frame] * batch)
            (network,), (whole,) = (measure(run, seconds=2) for run in runs)
            rows.append(
                {
                    "bundle": repr(model),
                    "batch": batch,
                    "p50 ms": network.percentile_ms(50),
                    "p99 ms": network.percentile_ms(99),
                    "predict p50 ms": whole.percentile_ms(50),
                }
            )
    yield Table("Bundles", "The network with its copies; and `predict` on 720p frames.", rows)
