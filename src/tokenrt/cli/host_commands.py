"""The host's commands, which join the command line where its packages are installed."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from tokenrt.cli.options import BackendOption, with_build_options
from tokenrt.errors import TokenrtError
from tokenrt.options import BuildOptions

if TYPE_CHECKING:
    from tokenrt.pipeline.request import Request
    from tokenrt.pipeline.stages.graphs import ModelGraph

Out = Annotated[Path | None, Option(help="The bundle. Default: engines/<model>-<precision>.")]
Data = Annotated[Path | None, Option(help="Labelled images, for --max-drop.")]
MaxDrop = Annotated[float | None, Option(min=0, help="The budget, in points of top-1 or mIoU.")]


@with_build_options
def engine(
    options: BuildOptions,
    out: Out = None,
    data: Data = None,
    max_drop: MaxDrop = None,
    backend: BackendOption = "auto",
) -> None:
    """Export, rewrite, calibrate, compile and build."""
    from tokenrt.pipeline.build import make_engine
    from tokenrt.pipeline.summary import summarise

    print(summarise(*make_engine(options, out, data, max_drop, backend)))


@with_build_options
def export(options: BuildOptions, out: Out = None) -> None:
    """Run the first stage alone, and print its ONNX file's path."""
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.stages import flow

    request = resolve(options, out)
    graph = flow.exported(request).result
    _hand_over(request, graph, "exported.onnx", graph.content, [])


@with_build_options
def rewrite(options: BuildOptions, out: Out = None) -> None:
    """Run the stages up to the rewrite, and print its ONNX file's path."""
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.stages import flow

    request = resolve(options, out)
    graph = flow.rewritten(request).result
    _hand_over(request, graph, "rewritten.onnx", graph.content, graph.notes)


@with_build_options
def calibrate(
    options: BuildOptions, out: Out = None, data: Data = None, max_drop: MaxDrop = None
) -> None:
    """Run the stages up to calibration, and print the path of a file for --policy."""
    from tokenrt.pipeline.calibrations import new_calibration, ready_calibration, within_budget
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.stages import flow
    from tokenrt.utils.files import digest

    request = resolve(replace(options, precision="int8"), out, data, max_drop)
    measuring = flow.calibrated(request, graph := flow.rewritten(request))
    ready = ready_calibration(request, measuring, None)
    calibration = within_budget(request, graph, ready or new_calibration(request, measuring, None))
    name = f"precision.{digest(calibration.encode())[:8]}.json"
    # An existing file is not replaced, since the user may have edited it.
    content = None if (request.work / name).exists() else calibration.encode()
    _hand_over(request, graph.result, name, content, [calibration.verdict])


def _hand_over(
    request: "Request", graph: "ModelGraph", name: str, content: bytes | None, notes: list[str]
) -> None:
    from tokenrt.utils.console import say
    from tokenrt.utils.files import write_whole

    if content:
        write_whole(request.work / name, content)
    say("\n".join([*notes, f"With {request.source.weights.describe(len(graph.labels))}:"]))
    print(request.work / name)


def train(
    data: Annotated[Path, Option(help="A labelled folder; `tokenrt data` shows how it reads.")],
    out: Annotated[Path, Option(help="The .safetensors file to write.")],
    model: Annotated[str | None, Option(help="Default: that of --weights.")] = None,
    weights: Annotated[str | None, Option(help="A file to fine-tune, or `demo`.")] = None,
    size: Annotated[str | None, Option(help="384, or height x width: 384x512.")] = None,
    epochs: Annotated[int | None, Option(min=1)] = None,
    batch: Annotated[int | None, Option(min=2, help="Images in each step.")] = None,
    lr: Annotated[float | None, Option(min=1e-9, max=1, help="The new layers' peak rate.")] = None,
    mirror: Annotated[Literal["on", "off"], Option(help="`off` if left and right matter.")] = "on",
) -> None:
    """Train or fine-tune. The same command resumes a run that was stopped."""
    from tokenrt.pipeline.catalogue import find_model
    from tokenrt.pipeline.training.loop import Settings
    from tokenrt.pipeline.training.train import train as run
    from tokenrt.pipeline.weights_card import read_card

    start = Path(weights).expanduser() if weights and weights != "demo" else None
    if not (name := model or (start and read_card(start).get("model"))):
        raise TokenrtError("Give MODEL, such as vt_fpn_r18.")
    spec = find_model(name)
    if weights == "demo" and not (start := spec.demo_weights):
        raise TokenrtError(f"{name} has no demo weights.")
    run(
        spec,
        data,
        out,
        start,
        BuildOptions.from_keywords(size=size).size,
        Settings(epochs, batch, lr, mirror == "on"),
    )


@with_build_options
def gpu_check(options: BuildOptions) -> None:
    """Run the demo bundles and every kernel on this GPU, and check their results."""
    from tokenrt.pipeline.gpu_check import main

    main(options)


COMMANDS = (engine, export, rewrite, calibrate, train, gpu_check)
