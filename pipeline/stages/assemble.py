"""The earlier stages' results, as a bundle's manifest and files."""

import msgspec

from tokenrt.bundle import GRAPH, PLANS, PRECISION, PROBE
from tokenrt.bundle.launch_plan import Compiled
from tokenrt.bundle.manifest import FORMAT, Manifest
from tokenrt.pipeline.framing import Framing
from tokenrt.pipeline.request import ModelSource
from tokenrt.pipeline.stages.convert import Converted
from tokenrt.pipeline.stages.graphs import ModelGraph
from tokenrt.pipeline.stages.kernels import Kernels
from tokenrt.preprocess import USUAL_FITS
from tokenrt.types import Plugins
from tokenrt.utils.files import digest
from tokenrt.version import __version__


def assemble(
    graph: ModelGraph,
    converted: Converted,
    kernels: Kernels | None,
    source: ModelSource,
    batch: int,
    plugins: Plugins,
    framing: Framing,
) -> tuple[Manifest, dict[str, bytes]]:
    from tokenrt.plugins.planner.joining import without_kernel  # it imports Triton

    kernels = kernels or Kernels(Compiled(), {}, [])
    calibration, fit = converted.calibration, framing.fit(graph.task)
    own_fit = None if fit == USUAL_FITS[fit.resize] else fit
    files = {
        GRAPH: converted.model.SerializeToString(),
        **kernels.files,
        PLANS: msgspec.json.encode(kernels.compiled),
        PROBE: converted.probe.encode(),
    }
    if calibration.inputs or calibration.choices:
        files[PRECISION] = calibration.encode()
    notes = [*graph.notes, *converted.notes, calibration.verdict, *kernels.notes]
    manifest = Manifest(
        format=FORMAT if own_fit else 2,  # so that an earlier tokenrt runs what it can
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
        tokenrt_version=__version__,
        multi_label=graph.multi_label,
        without_kernel=without_kernel(converted.model) if converted.precision != "fp32" else [],
    )
    return manifest, files
