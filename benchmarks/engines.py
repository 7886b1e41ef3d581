"""Our TensorRT engines, beside the plain export at FP16 and stock ModelOpt's INT8."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx

from tokenrt.backends.tensorrt.builder import build_engine
from tokenrt.backends.tensorrt.library import open_library
from tokenrt.backends.tensorrt.runtime import TensorRtBackend
from tokenrt.benchmarks.peers import WORK, default_network, normalised, our_bundle, stock_int8
from tokenrt.bundle.probe import probe_images
from tokenrt.cuda.gpu import gpu_present
from tokenrt.cuda.streams import cuda_context
from tokenrt.engine.opening import open_backend
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.stages.export import plain_export
from tokenrt.utils.console import say
from tokenrt.utils.files import write_whole
from tokenrt.utils.tables import NOT_MEASURED, Table
from tokenrt.utils.timing import measure

TITLE = "TensorRT engines"
METHOD = (
    "Pinned input to pinned logits, each as a CUDA graph, in turns. A segmenter's argmax is in our "
    "time and not in the peers'. The peers take normalised floats; normalising is not timed. "
    "Ours is what the race chose."
)


def tables(
    models: Sequence[str] = ("ceit_t", "vt_r18", "vt_fpn_r18"), batches: Sequence[int] = (1, 8, 64)
) -> Iterator[Table]:
    if not gpu_present() or not find_spec("tensorrt"):
        yield Table(TITLE, f"{NOT_MEASURED.capitalize()}: it needs a GPU and TensorRT.", [])
        return
    for name in models:
        peers, rows = peer_graphs(name), []
        for batch in batches:
            ours = {f"tokenrt {each}": our_bundle(name, each, batch) for each in ("fp16", "int8")}
            images = probe_images(ours["tokenrt fp16"].manifest.size)[:1].repeat(batch, 0)
            runs = {}
            for title, graph in peers.items():
                feed = normalised(images).astype(np.float16 if "FP16" in title else np.float32)
                try:
                    runs[title] = partial(_engine(graph, batch).run, feed)
                except TokenrtError as error:
                    say(f"{title}: {error}")
            for title, bundle in ours.items():
                runs[title] = partial(open_backend(bundle, "auto").run, images, ["logits"])
            times = dict(zip(runs, measure(*runs.values(), seconds=2), strict=True))
            peer_times = [times[each].percentile_ms(50) for each in peers if each in times]
            best = min(peer_times, default=np.nan)
            for title, each in times.items():
                p50, p99 = map(each.percentile_ms, (50, 99))
                row = {"batch": batch, "engine": title, "p50 ms": p50, "p99 ms": p99}
                rows.append(row | {"against the faster peer": best / p50})
        yield Table(f"{TITLE}: {name}", METHOD, rows)


def peer_graphs(name: str) -> dict[str, onnx.ModelProto]:
    network, plain = default_network(name), WORK / f"{name}.onnx"
    write_whole(plain, plain_export(network).SerializeToString())
    graphs = {"plain FP16": plain_export(replace(network, module=network.module.half()))}
    try:
        quantised = stock_int8("modelopt", plain, probe_images(network.size))
        graphs["stock ModelOpt INT8"] = onnx.load(quantised)
    except TokenrtError as error:
        say(str(error))
    for graph in graphs.values():  # TensorRtBackend binds its input by this name
        graph.graph.input[0].name = "images"
        for node in graph.graph.node:
            node.input[:] = ["images" if each == "normalised" else each for each in node.input]
    return graphs


def _engine(graph: onnx.ModelProto, batch: int) -> TensorRtBackend:
    library = open_library("tensorrt")
    with cuda_context():
        return TensorRtBackend(library, build_engine(library, graph, batch), batch, library.name)
