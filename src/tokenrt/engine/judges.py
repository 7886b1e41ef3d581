"""Checks a choice of tactics against the probe. One tactic is never the reference for another."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from tokenrt.backends import CONFIDENCE
from tokenrt.bundle import GRAPH, Bundle
from tokenrt.bundle.fused import inline, port_of, set_nodes
from tokenrt.bundle.kernels import ends_of
from tokenrt.bundle.launch_plan import Join, Port
from tokenrt.bundle.probe import Probe, Tensors

# Runs the plan with the tactics under test. Takes output indices and inputs; returns the outputs.
RunPlan = Callable[[Sequence[int], Sequence[np.ndarray]], list[np.ndarray]]


class WholeJudge:
    """For a plan from pixels to logits."""

    def __init__(self, probe: Probe, join: Join) -> None:
        self._probe, self._outputs = probe, join.outputs

    def inputs(self, images: np.ndarray) -> list[np.ndarray]:
        return [images]

    def mismatch(self, run_plan: RunPlan, batch: int) -> str | None:
        def run(images: np.ndarray, names: Sequence[str] = self._outputs) -> Tensors:
            asked = list(map(self._outputs.index, names))
            return dict(zip(names, run_plan(asked, [images]), strict=True))

        usual = [name for name in self._outputs if name != CONFIDENCE]
        if mismatch := self._probe.mismatch(lambda images: run(images, usual), batch):
            return mismatch
        if CONFIDENCE not in self._outputs:
            return None
        # A different kernel makes the mask when the confidence is asked for, so check it too.
        outputs = run(self._probe.images[:1])
        if not np.isfinite(outputs[CONFIDENCE]).all():
            return "its confidence is not finite"
        return self._probe.mask_mismatch(outputs["mask"], [0])


class PluginJudge:
    """For a plan of part of the graph. The CPU runs the rest, before it and after it."""

    def __init__(self, probe: Probe, join: Join, bundle: Bundle) -> None:
        from tokenrt.backends.cpu import CpuBackend

        model = onnx.load_from_string(bundle.read(GRAPH))
        self._probe, self._plan = probe, bundle.compiled.plan(join)
        self._reads, self._writes = ends_of(join, model)
        inline(model)
        later = [each.name for each in model.graph.output if each.name not in self._writes]
        self._before = CpuBackend(_subgraph(model, [], self._reads))
        self._after = CpuBackend(_subgraph(model, self._writes, later)) if later else None
        self._input_cache: dict[bytes, Tensors] = {}

    def inputs(self, images: np.ndarray) -> list[np.ndarray]:
        tensors = []
        for image in images:
            if (key := image.tobytes()) not in self._input_cache:
                self._input_cache[key] = self._before.run(image[None])
            tensors.append(self._input_cache[key])
        return [
            port.stored(np.concatenate([each[name] for each in tensors]))
            for name, port in zip(self._reads, self._plan.inputs, strict=True)
        ]

    def mismatch(self, run_plan: RunPlan, batch: int) -> str | None:
        def run(images: np.ndarray) -> Tensors:
            stored = run_plan(range(len(self._writes)), self.inputs(images))
            made = dict(zip(self._writes, map(Port.named, self._plan.outputs, stored), strict=True))
            if self._after is None:
                return made
            return made | self._after.run_on({"images": images, **_as_fp32(made)})

        # A larger batch would keep the CPU busy. The engine is probed at its largest afterwards.
        return self._probe.mismatch(run, min(batch, 2))


def _as_fp32(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """The CPU holds FP16 as FP32."""
    return {
        name: each.astype(np.float32) if each.dtype == np.float16 else each
        for name, each in tensors.items()
    }


def _subgraph(
    model: onnx.ModelProto, given: Sequence[str], wanted: Sequence[str]
) -> onnx.ModelProto:
    """The nodes that make `wanted` from the images and `given`."""
    part = onnx.ModelProto()
    part.CopyFrom(model)

    def described(name: str) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(port_of(model, name).dtype))
        return helper.make_tensor_value_info(name, kind, None)

    del part.graph.output[:]
    part.graph.output.extend(map(described, wanted))
    part.graph.input.extend(map(described, given))
    set_nodes(part, [node for node in model.graph.node if set(given).isdisjoint(node.output)])
    return part


Judge = WholeJudge | PluginJudge
