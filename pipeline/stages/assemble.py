"""The earlier stages' results, as a bundle's manifest and files."""

import msgspec

from tokenrt import bundle
from tokenrt.files import digest
from tokenrt.kernels.plan import Compiled
from tokenrt.pipeline.framing import Framing
from tokenrt.pipeline.request import ModelSource
from tokenrt.pipeline.stages.convert import Converted
from tokenrt.pipeline.stages.graphs import Graph
from tokenrt.pipeline.stages.kernels import Kernels
from tokenrt.plugins.joining import without_kernel
from tokenrt.preprocess import USUAL_FITS


def assemble(
    graph: Graph,
    converted: Converted,
    kernels: Kernels | None,
    source: ModelSource,
    batch: int,
    plugins: bundle.Plugins,
    framing: Framing,
) -> tuple[bundle.Manifest, dict[str, bytes]]:
    kernels = kernels or Kernels(Compiled(), {}, [])
    calibration, fit = converted.calibration, framing.fit(graph.task)
    own_fit = None if fit == USUAL_FITS[fit.resize] else fit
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
        format=bundle.FORMAT if own_fit else 2,  # so that an earlier tokenrt runs what it can
        model=source.model,
        task=graph.task,
        precision=converted.precision,
        size=graph.size,
        batch=batch,
        labels=graph.labels,
        mean=source.normalisation.mean,
        std=source.normalisation.std,
        weights=source.weights,
        plugins=plugins,
        layers=converted.layers,
        calibration_images=[*calibration.images, *calibration.searched],
        notes=list(filter(None, notes)),
        inputs={},
        files={name: digest(content) for name, content in files.items()},
        resize=fit.resize,
        own_fit=own_fit,
        multi_label=graph.multi_label,
        without_kernel=without_kernel(converted.model) if converted.precision != "fp32" else [],
    )
    return manifest, files
