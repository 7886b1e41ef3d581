"""The earlier stages' results, as a bundle's manifest and files."""

import msgspec

from tokenrt import bundle
from tokenrt.calib.record import Calibration
from tokenrt.files import digest
from tokenrt.kernels.plan import Compiled
from tokenrt.pipeline.request import ModelSource, resize_for
from tokenrt.pipeline.stages.convert import Converted
from tokenrt.pipeline.stages.graphs import Graph
from tokenrt.pipeline.stages.kernels import Kernels
from tokenrt.plugins.joining import without_kernel
from tokenrt.preprocess import Resize


def assemble(
    graph: Graph,
    calibration: Calibration,
    converted: Converted,
    kernels: Kernels | None,
    source: ModelSource,
    batch: int,
    plugins: bundle.Plugins,
    resize: Resize | None,
) -> tuple[bundle.Manifest, dict[str, bytes]]:
    kernels = kernels or Kernels(Compiled(), {}, [])
    files = {
        bundle.GRAPH: converted.model.SerializeToString(),
        **kernels.files,
        bundle.PLANS: msgspec.json.encode(kernels.compiled),
        bundle.PROBE: converted.probe.encode(),
    }
    if calibration.inputs or calibration.choices:
        files[bundle.PRECISION] = calibration.encode()
    notes = [*graph.notes, *converted.notes, calibration.verdict, *kernels.notes]
    manifest = bundle.Manifest(
        format=bundle.FORMAT,
        model=source.model,
        task=graph.task,
        precision=converted.precision,
        size=graph.size,
        batch=batch,
        labels=graph.labels,
        mean=source.mean,
        std=source.std,
        weights=source.weights,
        plugins=plugins,
        layers=converted.layers,
        calibration_images=calibration.images,
        notes=list(filter(None, notes)),
        inputs={},
        files={name: digest(content) for name, content in files.items()},
        resize=resize_for(graph.task, resize),
        multi_label=graph.multi_label,
        without_kernel=without_kernel(converted.model) if converted.precision != "fp32" else [],
    )
    return manifest, files
