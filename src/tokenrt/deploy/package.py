"""A bundle for other runtimes: Triton Inference Server, trtexec."""

import re
import tempfile
from pathlib import Path

import jinja2
import onnx

from tokenrt.backends.tensorrt.builder import graph_for_parser, with_one_image
from tokenrt.backends.tensorrt.norms import with_fp32_norms
from tokenrt.bundle import Bundle, open_bundle
from tokenrt.cuda.gpu import gpu_present
from tokenrt.engine.choice import usable_gpu
from tokenrt.engine.engines import ensure_engine
from tokenrt.errors import TokenrtError
from tokenrt.labels import display_name
from tokenrt.utils.console import say
from tokenrt.utils.files import is_stream, write_whole


def write_onnx(bundle: Bundle, path: Path) -> None:
    if path.exists() and not is_stream(path):  # it may be the user's own export
        raise TokenrtError(f"{path} exists. Remove it, or give another name.")
    # Spelled out: some parsers refuse LayerNormalization, and trtexec cannot try both ways.
    write_whole(path, with_fp32_norms(graph_for_parser(bundle), whole=False).SerializeToString())
    say(f"Wrote {path}: {bundle.manifest.describe()}.")


def write_repository(bundle: Bundle, repository: Path, backend: str) -> None:
    """Write a probed engine or, with no GPU, the graph for the server's ONNX Runtime backend."""
    manifest, graph = bundle.manifest, graph_for_parser(bundle)
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", bundle.folder.name)
    ours = f"{name}-tokenrt"
    for taken in filter(Path.exists, (repository / name, repository / ours)):
        raise TokenrtError(f"{taken} exists. Remove it, or give another folder.")
    if backend == "rtx":
        raise TokenrtError("Triton Inference Server cannot load a TensorRT-RTX engine.")
    if backend in ("cuda", "interpreter"):
        raise TokenrtError(
            f"BACKEND={backend} writes no model. Use tensorrt, or cpu for the graph."
        )
    with_engine = backend == "tensorrt" or (backend == "auto" and gpu_present())
    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=repository, prefix=".partial-") as scratch:
        model = Path(scratch, name)
        if with_engine:  # built in a copy, so that the bundle keeps its own fastest engine
            copy = Path(scratch, "a copy")  # no model has this name
            _copy(bundle, copy)
            graph = with_one_image(graph) if manifest.batch == 1 else graph  # as the engine is
            engine = ensure_engine(open_bundle(copy), "tensorrt", usable_gpu(), "off").path
            write_whole(model / "1" / "model.plan", engine.read_bytes())
        else:
            write_whole(model / "1" / "model.onnx", graph.SerializeToString())
        version = Path(scratch, ours, "1")
        _copy(bundle, version / "bundle")
        write_whole(version / "model.py", Path(__file__).with_name("serving.py").read_bytes())
        platform = "tensorrt_plan" if with_engine else "onnxruntime_onnx"
        runners = {name: f'platform: "{platform}"', ours: 'backend: "python"'}
        labels = "".join(" ".join(display_name(each).split()) + "\n" for each in manifest.labels)
        for each, runner in runners.items():
            write_whole(Path(scratch, each, "labels.txt"), labels)
            config = _config(each, graph, manifest.batch, runner)
            write_whole(Path(scratch, each, "config.pbtxt"), config)
        for each in runners:
            Path(scratch, each).rename(repository / each)
    say(f"Wrote {repository / ours}, which runs the bundle where the server has tokenrt.")
    say(f"Wrote {repository / name}: {manifest.describe()}.")
    if with_engine:
        say("Its engine passed the probe. The server needs this TensorRT version and GPU model.")
    else:
        say("It holds the graph. For a TensorRT engine, run this on the server's GPU.")
    if manifest.batch == 1:
        say("Dynamic batching needs a bundle made with BATCH above 1.")


def _copy(bundle: Bundle, folder: Path) -> None:
    for path in bundle.paths:
        write_whole(folder / path.relative_to(bundle.folder), path.read_bytes())


def _config(name: str, graph: onnx.ModelProto, batch: int, runner: str) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tokenrt.deploy", "."), trim_blocks=True
    )
    return templates.get_template("config.pbtxt.jinja").render(
        name=name,
        runner=runner,
        batch=batch,
        graph=graph.graph,
        is_fixed=bool(graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value),
        types={"images": "TYPE_UINT8", "logits": "TYPE_FP32", "mask": "TYPE_INT32"},
    )
