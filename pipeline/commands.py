"""The host's commands, which join the command line where its packages are installed."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tokenrt.cli.options import Backend, BuildOptions, parse_size, with_build_options
from tokenrt.errors import TokenrtError

Out = Annotated[Path | None, Option(help="The bundle. Default: engines/<model>-<precision>.")]
Data = Annotated[Path | None, Option(help="Labelled images, for --max-drop.")]
MaxDrop = Annotated[float | None, Option(min=0, help="The budget, in points of top-1 or mIoU.")]


@with_build_options
def engine(
    options: BuildOptions,
    out: Out = None,
    data: Data = None,
    max_drop: MaxDrop = None,
    backend: Backend = "auto",
) -> None:
    """Export, rewrite, calibrate, compile and build."""
    from tokenrt.pipeline.build import holding, make_bundle
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.summary import summarise
    from tokenrt.race.choice import build_here

    request = resolve(options, out, data, max_drop)
    with holding(request.folder):
        bundle = make_bundle(request)
        try:
            plan = build_here(bundle, backend)
        except TokenrtError as error:
            raise TokenrtError(
                f"The bundle {bundle.folder} is whole, but has no plan. {error}"
            ) from error
    print(summarise(bundle, plan))


@with_build_options
def export(options: BuildOptions, out: Out = None) -> None:
    """Run the first stage alone, and print its ONNX file's path."""
    from tokenrt.console import say
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.stages.graphs import EXPORTED, exported_graph

    request = resolve(options, out)
    say(f"With {request.source.weights.describe(len(exported_graph(request).labels))}:")
    print(request.work / EXPORTED)


@with_build_options
def rewrite(options: BuildOptions, out: Out = None) -> None:
    """Run the stages up to the rewrite, and print its ONNX file's path."""
    from tokenrt.console import say
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.stages.graphs import REWRITTEN, rewritten_graph

    request = resolve(options, out)
    graph = rewritten_graph(request)
    say("\n".join([*graph.notes, f"With {request.source.weights.describe(len(graph.labels))}:"]))
    print(request.work / REWRITTEN)


@with_build_options
def calibrate(
    options: BuildOptions, out: Out = None, data: Data = None, max_drop: MaxDrop = None
) -> None:
    """Run the stages up to calibration, and print the path of a file for --policy."""
    from tokenrt.console import say
    from tokenrt.files import digest, write_whole
    from tokenrt.pipeline.request import resolve
    from tokenrt.pipeline.stages.calibrate import new_calibration, ready_calibration
    from tokenrt.pipeline.stages.graphs import rewritten_graph

    request = resolve(replace(options, precision="int8"), out, data, max_drop)
    ready, graph = ready_calibration(request, None), rewritten_graph(request)
    calibration = ready or new_calibration(request, graph)
    path = request.work / f"precision.{digest(calibration.encode())[:8]}.json"
    if not path.exists():  # it may have been edited since
        write_whole(path, calibration.encode())
    say(f"{calibration.verdict}\nWith {request.source.weights.describe(len(graph.labels))}:")
    print(path)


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
    run(spec, data, out, start, parse_size(size), Settings(epochs, batch, lr, mirror == "on"))


@with_build_options
def gpu_check(options: BuildOptions) -> None:
    """Run the demo bundles and every kernel on this GPU, and check their results."""
    from tokenrt.pipeline.gpu_check import main

    main(options)


def existing_or_new_bundle(options: BuildOptions) -> Path:
    from tokenrt.pipeline.build import existing_or_new
    from tokenrt.pipeline.request import resolve

    return existing_or_new(resolve(options)).folder


def precisions_of(options: BuildOptions) -> list[str]:
    """What a report compares: FP32, with the precision asked for or with all that can be had."""
    from tokenrt.console import say
    from tokenrt.pipeline.request import resolve

    if options.precision:
        return list(dict.fromkeys(["fp32", options.precision]))
    int8 = resolve(replace(options, precision="int8"))
    if resolve(options).precision == "int8" or int8.folder.exists():
        return ["fp32", "fp16", "int8"]
    say("INT8 is left out: these weights carry no ranges. Add CALIB to include it.")
    return ["fp32", "fp16"]


COMMANDS = (engine, export, rewrite, calibrate, train, gpu_check)
