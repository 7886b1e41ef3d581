"""A bundle for other runtimes: Triton Inference Server, trtexec."""

import re
import tempfile
from pathlib import Path

import onnx

from tokenrt.bundle import Bundle, open_bundle
from tokenrt.console import say
from tokenrt.data.labels import display_name
from tokenrt.errors import TokenrtError
from tokenrt.files import is_stream, write_whole
from tokenrt.gpu import gpu_present
from tokenrt.race.choice import usable_gpu
from tokenrt.race.engines import ensure_engine
from tokenrt.trt.builder import graph_for_parser, with_one_image
from tokenrt.trt.norms import with_fp32_norms

QUEUE_MICROSECONDS = 500


def write_onnx(bundle: Bundle, path: Path) -> None:
    if path.exists() and not is_stream(path):  # it may be the user's own export
        raise TokenrtError(f"{path} exists. Remove it, or give another name.")
    # Spelled out: some parsers refuse LayerNormalization, and trtexec cannot try both ways.
    write_whole(path, with_fp32_norms(graph_for_parser(bundle), whole=False).SerializeToString())
    say(f"Wrote {path}: {bundle.manifest.describe()}.")


def write_repository(bundle: Bundle, repository: Path, backend: str) -> None:
    """With a GPU, a checked engine. Without, the graph, for the server's ONNX Runtime backend."""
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
    def tensor(value: onnx.ValueInfoProto) -> str:
        kind = value.type.tensor_type
        dtype = {"images": "TYPE_UINT8", "logits": "TYPE_FP32", "mask": "TYPE_INT32"}[value.name]
        # With a largest batch of 0 the server adds no batch axis, so the shape states it.
        dims = [axis.dim_value for axis in kind.shape.dim[0 if is_fixed else 1 :]]
        labels = ' label_filename: "labels.txt"' * (len(kind.shape.dim) == 2)
        return f'{{ name: "{value.name}" data_type: {dtype} dims: {dims}{labels} }}'

    is_fixed = bool(graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value)
    lines = [
        f'name: "{name}"',
        runner,
        f"max_batch_size: {0 if is_fixed else batch}",
        *(f"input {tensor(value)}" for value in graph.graph.input),
        *(f"output {tensor(value)}" for value in graph.graph.output),
    ]
    if not is_fixed:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {QUEUE_MICROSECONDS} }}")
    return "\n".join(lines) + "\n"
