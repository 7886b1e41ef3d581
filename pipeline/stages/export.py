"""PyTorch to ONNX: BatchNorm folded, LayerNorm whole, a symbolic batch, and uint8 pixels in."""

import io
import warnings

import onnx
import onnx_graphsurgeon as gs
import torch

from tokenrt.bundle.fused import OPSET
from tokenrt.bundle.probe import probe_images
from tokenrt.graphs.canonical import canonicalise
from tokenrt.graphs.canonical.endings import Ending
from tokenrt.graphs.canonical.ends import set_outputs, set_uint8_input
from tokenrt.graphs.groups import OpenGraph, close_graph
from tokenrt.pipeline.catalogue import ModelSpec
from tokenrt.pipeline.models.network import Network, new_network, normalise
from tokenrt.pipeline.stages.check import check_images, check_same
from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD
from tokenrt.types import Size


def export_network(network: Network) -> onnx.ModelProto:
    graph = gs.import_onnx(plain_export(network))
    canonicalise(graph)
    set_uint8_input(graph, IMAGENET_MEAN, IMAGENET_STD)
    set_outputs(graph, graph.outputs[0], network.spec.task, Ending())
    model = close_graph(OpenGraph(graph))
    images = check_images(network.size)
    with torch.no_grad():
        expected = network.module(normalise(images)).numpy()
    check_same(model.SerializeToString(), images, expected, "The export differs from PyTorch")
    return model


def plain_export(network: Network) -> onnx.ModelProto:
    """A plain `torch.onnx.export`. Stored ranges depend on the tracing exporter's node names."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network.module,
            (next(network.module.parameters()).new_zeros(1, 3, *network.size),),
            file,  # type: ignore[arg-type]
            input_names=["normalised"],
            dynamic_axes={"normalised": {0: "batch"}},
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def random_network(spec: ModelSpec, size: Size, labels: list[str] | None = None) -> Network:
    """Seeded, with BatchNorm fitted to the probe so that its outputs vary with the image."""
    torch.manual_seed(0)
    classes = 1000 if spec.task == "classification" else 19
    network = new_network(spec, labels or [f"random {index}" for index in range(classes)], size)
    last = "bn3" if spec.family == "ceit" or spec.scale >= 50 else "bn2"
    for name, part in network.module.named_modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
            # Keep residual branches small, as trained ones are. Large ones amplify rounding errors.
            torch.nn.init.constant_(part.weight, 0.2 if name.endswith(last) else 1.0)
    with torch.no_grad():
        network.module.train()(normalise(probe_images(size)[:4]))
    network.module.eval()
    return network
