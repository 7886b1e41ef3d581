"""`tokenrt inspect`: what a bundle holds, without running it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import onnx

from tokenrt.bundle import GRAPH, Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.engine.engines import recorded_engines
from tokenrt.labels import display_name
from tokenrt.utils.tables import Table

Facts = dict[str, Any]
SHOWN_CLASSES = 30


def inspect_bundle(bundle: Bundle) -> Facts:
    manifest = bundle.manifest
    return {
        "id": manifest.id,
        "tokenrt_version": manifest.tokenrt_version or None,
        "format": manifest.format,
        "model": manifest.model,
        "task": manifest.task,
        "precision": manifest.precision,
        "weights": manifest.weights.describe(len(manifest.labels)),
        "input": {"height": manifest.size[0], "width": manifest.size[1], "batch": manifest.batch},
        "preprocessing": {
            **asdict(manifest.fit),
            "description": manifest.fit.describe(),
            "mean": manifest.mean,
            "std": manifest.std,
        },
        "classes": list(map(display_name, manifest.labels)),
        "layers": list(_layers(bundle)),
        "memory_mb": _memory(bundle),
        "targets": sorted({cubin.sm for cubin in bundle.compiled.cubins}),
        "needs_tensorrt_because": whole_plan_obstacle(bundle),
        "engines": list(_engines(bundle)),
    }


def as_text(facts: Facts) -> str:
    fit, classes = facts["preprocessing"], facts["classes"]
    more = f", and {len(classes) - SHOWN_CLASSES} more" if len(classes) > SHOWN_CLASSES else ""
    memory = ", ".join(f"{name} {size:.1f} MB" for name, size in facts["memory_mb"].items())
    if obstacle := facts["needs_tensorrt_because"]:
        memory += f". Each engine gives its own total. A GPU needs TensorRT, since {obstacle}"
    lines = {
        "Bundle": f"{facts['id']}, made by tokenrt {facts['tokenrt_version'] or 'before 0.5.0'}",
        "Model": "{model} for {task} at {precision}, with {weights}".format(**facts),
        "Input": "BGR, {height} high and {width} wide, in batches of up to {batch}".format(
            **facts["input"]
        ),
        "Frames": "{description}; the graph applies RGB mean {mean} and std {std}".format(**fit),
        "Classes": f"{len(classes)}: {', '.join(classes[:SHOWN_CLASSES])}{more}",
        "Memory": memory,
        "Targets": ", ".join(map(_target, facts["targets"])) or "none; it has no kernels",
        "Engines": "\n         ".join(map(_engine, facts["engines"])) or "none has been built",
    }
    rows = [
        {
            "layer": layer["name"],
            "precision": layer["precision"],
            "multiply-adds": f"{layer['multiply_adds']:,}",
            "op": layer["op"] or "",
            "kernels": ", ".join(layer["kernels"]),
        }
        for layer in facts["layers"]
    ]
    method = "An op's layers share its kernels, among which a device's tuner chooses."
    head = "\n".join(f"{title:<9}{text}" for title, text in lines.items())
    return f"{head}\n\n{Table('Layers', method, rows).markdown()}"


def _target(sm: int) -> str:
    return f"SM {sm} ({', '.join(ARCHITECTURES[sm].gpus)})" if sm in ARCHITECTURES else f"SM {sm}"


def _engine(engine: Facts) -> str:
    took = engine["milliseconds"]
    outcome = f"{took:.3f} ms" if took else engine["failure"] or "not timed"
    if engine["megabytes"]:
        outcome += f", {engine['megabytes']:.1f} MB"
    where = f"{engine['library']} on {engine['gpu'] or 'no GPU'}"
    return f"{where}, with {engine['runs']}: {outcome}{' (kept)' if engine['is_kept'] else ''}"


def _layers(bundle: Bundle) -> Iterator[Facts]:
    compiled = bundle.compiled
    inner_layers = defaultdict(set)  # by the fused node that holds them
    for function in onnx.load_from_string(bundle.read(GRAPH)).functions:
        inner_layers[function.overload] = {node.name.split("@")[0] for node in function.node}
    runs_in: dict[str, tuple[str | None, list[str]]] = {}
    for join in [compiled.whole] if compiled.whole else compiled.plugins:
        for op, steps in join.steps_by_op():
            tactics = (tactic for at in steps for tactic in compiled.plan(join).steps[at])
            functions = (launch.function for tactic in tactics for launch in tactic)
            found = op.title, list(dict.fromkeys(functions))
            for covered in op.covers:
                runs_in |= dict.fromkeys({covered, *inner_layers[covered]}, found)
    is_recorded = all(join.ops for join in [*compiled.plugins, *filter(None, [compiled.whole])])
    elsewhere = None, ["native" if is_recorded else "not recorded; make the bundle again"]
    for layer in bundle.manifest.layers:
        title, kernels = runs_in.get(layer.name, elsewhere)
        yield {**asdict(layer), "op": title, "kernels": kernels}


def _memory(bundle: Bundle) -> dict[str, float]:
    """On the GPU, at the largest batch. Frames and the CUDA context are not counted."""
    if not (whole := bundle.compiled.whole):
        return {"weights": (bundle.folder / GRAPH).stat().st_size / 1e6}
    plan, batch = bundle.compiled.plan(whole), bundle.manifest.batch
    sizes = {
        "weights": whole.constants[1] - whole.constants[0],
        "workspace": batch * plan.workspace,
        "inputs and outputs": batch * sum(port.nbytes for port in (*plan.inputs, *plan.outputs)),
    }
    return {name: size / 1e6 for name, size in {**sizes, "total": sum(sizes.values())}.items()}


def _engines(bundle: Bundle) -> Iterator[Facts]:
    for record in recorded_engines(bundle):
        for trial in sorted(record.trials, key=lambda trial: trial != record.chosen):
            yield {
                "library": record.library,
                "gpu": record.gpu,
                "runs": trial.title,
                "milliseconds": trial.milliseconds,
                "megabytes": trial.megabytes,
                "failure": trial.failure,
                "is_kept": trial == record.chosen and not trial.failure,
            }
