"""The commands that also run on a device."""

from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tokenrt.cli.bundles import bundles_to_report, resolve_bundles
from tokenrt.cli.options import BackendOption, Verbose, set_verbose, with_build_options
from tokenrt.cli.video import video
from tokenrt.errors import TokenrtError, check_max_drop
from tokenrt.options import BuildOptions, parse_resolution

Bundles = Annotated[list[Path] | None, Argument(help="Bundles; or else give --model.")]


@with_build_options
def build(options: BuildOptions, bundles: Bundles = None, backend: BackendOption = "auto") -> None:
    """Build a bundle's engine for this GPU, and check it against the probe."""
    from tokenrt.bundle import open_bundle
    from tokenrt.engine.building import build_here
    from tokenrt.utils.console import say

    for folder in resolve_bundles(bundles, replace(options, plugins=None) if bundles else options):
        bundle = open_bundle(folder)
        say(f"{bundle.manifest.describe()}\n{build_here(bundle, backend, options.plugins)}")


@with_build_options
def report(
    options: BuildOptions,
    data: Annotated[Path, Option(help="A labelled folder, plain images, or a video.")],
    bundles: Bundles = None,
    out: Annotated[Path | None, Option(help="Default: reports/<model>.")] = None,
    max_drop: Annotated[float | None, Option(min=0, help="Fail past this many points.")] = None,
    backend: BackendOption = "auto",
) -> None:
    """Measure what FP16 and INT8 lose against FP32."""
    from tokenrt.report import make_report

    if not data.exists():
        raise TokenrtError(f"There is no folder or video {data}.")
    check_max_drop(max_drop)
    if options.given and not bundles:
        folders = bundles_to_report(options, backend)
    else:
        folders = resolve_bundles(bundles, options)
    make_report(folders, data, out, backend, max_drop)


@with_build_options
def bench(
    options: BuildOptions,
    bundles: Bundles = None,
    out: Annotated[Path, Option(help="The JSON file; a table goes beside it.")] = Path(
        "bench.json"
    ),
    only: Annotated[str | None, Option(help="Sections, with commas between them.")] = None,
    backend: BackendOption = "auto",
) -> None:
    """Time every path that this machine can run, beside its fastest peer."""
    folders = resolve_bundles(bundles, options) if bundles or options.given else []
    from tokenrt.cli.bench import run_benchmarks
    from tokenrt.utils.files import check_not_inputs

    check_not_inputs([out], options.files)
    run_benchmarks(folders, only, backend, out)


def data(
    folder: Annotated[Path | None, Argument(help="A data set; or else give --data.")] = None,
    data: Annotated[Path | None, Option(help="The same.")] = None,
    out: Annotated[Path | None, Option(help="The sheet. Default: reports/<name>.jpg.")] = None,
) -> None:
    """Say how a data set is read, and write a sheet of its images with their labels."""
    import cv2

    from tokenrt.data.folders import DataFolder
    from tokenrt.report.sheet import draw_sheet
    from tokenrt.utils.files import check_not_inputs, write_whole

    if not (folder := folder or data):
        raise TokenrtError("Give a data set's folder.")
    out = out or Path("reports", f"{folder.resolve().name}.jpg")
    if out.suffix.lower() not in (".jpg", ".png"):
        raise TokenrtError(f"OUT must end in .jpg or .png, not {out.name}.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise TokenrtError(f"{out} would become part of the data set. Give an OUT outside it.")
    if not (opened := DataFolder(folder)).splits:
        raise TokenrtError(f"There are no images in {folder}.")
    check_not_inputs([out], (path for split in opened.splits for path in opened.photos(split)))
    print(opened.describe())
    write_whole(out, cv2.imencode(out.suffix, draw_sheet(opened))[1].tobytes())
    print(f"Wrote {out}.")


def inspect(
    bundle: Annotated[Path, Argument(help="A bundle.")],
    json: Annotated[bool, Option("--json", help="Print JSON, with every class.")] = False,
) -> None:
    """Show a bundle's model, input, classes, layers, memory, targets and engines."""
    from tokenrt.bundle import open_bundle
    from tokenrt.deploy.inspection import as_text, inspect_bundle

    facts = inspect_bundle(open_bundle(bundle))
    print(dumps(facts, indent=1) if json else as_text(facts))


def doctor() -> None:
    """Check the board, the driver, TensorRT, GStreamer and the cameras."""
    from tokenrt.deploy.doctor import examine

    findings = examine()
    print("\n".join(finding.describe() for finding in findings))
    if any(finding.is_fatal for finding in findings):
        raise Exit(1)


def package(
    bundle: Annotated[Path, Argument(help="A bundle.")],
    triton: Annotated[Path | None, Option(help="A Triton Inference Server repository.")] = None,
    onnx: Annotated[Path | None, Option(help="A file in standard ops, for trtexec.")] = None,
    c: Annotated[Path | None, Option("--c", help="A folder for a C library, for this GPU.")] = None,
    resolution: Annotated[str | None, Option(help="Of the C library's frames: 1280x720.")] = None,
    backend: BackendOption = "auto",
    verbose: Verbose = False,
) -> None:
    """Write a bundle for other runtimes."""
    from tokenrt.bundle import open_bundle
    from tokenrt.deploy.c_library import write_c_library
    from tokenrt.deploy.package import write_onnx, write_repository

    set_verbose(verbose)
    if not (triton or onnx or c):
        raise TokenrtError("Give --c DIR, --triton DIR or --onnx FILE.")
    if bool(c) != bool(resolution):
        raise TokenrtError(
            "--c and --resolution go together: a C library takes frames of one size."
        )
    if c and resolution:
        write_c_library(open_bundle(bundle), c, parse_resolution(resolution)[::-1])
    if onnx:
        write_onnx(open_bundle(bundle), onnx)
    if triton:
        write_repository(open_bundle(bundle), triton, backend)


COMMANDS = (build, video, report, bench, data, inspect, doctor, package)
