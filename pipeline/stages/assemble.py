"""A rewritten graph and a calibration, made into a bundle's files."""

from dataclasses import replace

import msgspec

from tokenrt import bundle
from tokenrt.calib.lower import lower
from tokenrt.calib.overflow import overflowing_nodes
from tokenrt.calib.record import Calibration
from tokenrt.console import stage
from tokenrt.errors import TokenrtError
from tokenrt.files import digest
from tokenrt.graphs.groups import open_graph
from tokenrt.kernels.plan import Compiled
from tokenrt.pipeline.request import Request
from tokenrt.pipeline.stages.graphs import Graph
from tokenrt.pipeline.stages.kernels import compile_graph
from tokenrt.pipeline.stages.make_probe import make_probe
from tokenrt.plugins.compiler import can_compile
from tokenrt.plugins.joining import without_kernel
from tokenrt.probe import probe_images

WEAK_PROBE = 0.3


def assemble(
    request: Request, graph: Graph, calibration: Calibration, sms: list[int], inputs: dict[str, str]
) -> dict[str, bytes]:
    source, precision = request.source, request.precision
    images, notes = probe_images(graph.size), list(graph.notes)
    with stage(f"Converting to {precision} and making the probe"):
        keep_fp32 = set(calibration.keep_fp32)
        if precision != "fp32":
            keep_fp32.update(overflowing_nodes(open_graph(graph.content), images))
        lowered = lower(graph.content, precision, replace(calibration, keep_fp32=sorted(keep_fp32)))
        files = {bundle.GRAPH: lowered.model.SerializeToString()}
        probe = make_probe(graph.content, files[bundle.GRAPH], images, precision)
    if keep_fp32:
        unfused = f", and {', '.join(lowered.unfused)} native" if lowered.unfused else ""
        notes.append(f"{len(keep_fp32)} nodes would overflow FP16, so they stay FP32{unfused}.")
    if probe.tolerance > WEAK_PROBE and precision == "fp16":
        raise TokenrtError(
            "FP16 is too coarse for this network: its answers change. Use PRECISION=fp32."
        )
    if probe.tolerance > WEAK_PROBE:
        notes.append(f"The probe allows {probe.tolerance:.0%} of error: check with `make report`.")
    notes += [calibration.verdict] if calibration.verdict else []

    mode = request.options.plugins or "auto"
    compiled = Compiled()
    if mode != "off" and precision != "fp32":
        for sm in [sm for sm in sms if not can_compile(sm)]:
            problem = f"This Triton cannot compile for SM {sm}; a newer one can."
            if request.options.target:
                raise TokenrtError(problem)
            sms, notes = [each for each in sms if each != sm], [*notes, problem]
        with stage(f"Compiling kernels for SM {', '.join(map(str, sms))}"):
            compiled, kernel_files = compile_graph(lowered.model, request.batch, sms)
        files |= kernel_files
    files |= {bundle.PLANS: msgspec.json.encode(compiled), bundle.PROBE: probe.encode()}
    if calibration.inputs or calibration.choices:
        files[bundle.PRECISION] = calibration.encode()
    manifest = bundle.Manifest(
        format=bundle.FORMAT,
        model=source.model,
        task=graph.task,
        precision=precision,
        size=graph.size,
        batch=request.batch,
        labels=graph.labels,
        mean=source.mean,
        std=source.std,
        weights=source.weights,
        plugins=mode,
        layers=lowered.layers,
        calibration_images=calibration.images,
        notes=notes,
        inputs=inputs,
        files={name: digest(content) for name, content in files.items()},
        resize=request.resize_for(graph.task),
        multi_label=graph.multi_label,
        without_kernel=without_kernel(lowered.model) if precision != "fp32" else [],
    )
    return files | {bundle.MANIFEST: bundle.encode_manifest(manifest)}
