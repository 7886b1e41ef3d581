"""Groups a graph's ops into launch plans: one whole plan for `cuda`, and plugins for TensorRT."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import onnx

from tokenrt.backends import CONFIDENCE
from tokenrt.bundle.fused import port_of
from tokenrt.bundle.launch_plan import Compiled, Join, Port
from tokenrt.plugins.planner.launch_plans import Plans
from tokenrt.plugins.planner.recognise import recognise
from tokenrt.plugins.standard.graph import MatchedOp, StoredTensor, TypedGraph
from tokenrt.plugins.standard.logits import logits
from tokenrt.plugins.standard.stem import with_pooled_stem

# These only move or retype values, so they do not count as layers.
PLUMBING = {"Cast", "QuantizeLinear", "Reshape", "Transpose", "Slice", "Shape"}
BACKBONE = {
    "ImageToTokens",
    "PatchTokens",
    "Stem",
    "Convolution",
    "MaxPool",
    "Convert",
    "Mean",
    "Linear",
    "Enlarge",
}


def plan_graph(
    model: onnx.ModelProto, batch: int | None, sms: Collection[int]
) -> tuple[Compiled, Plans]:
    """Plans the plugins, and the whole graph if every node has a kernel. Compiles nothing."""
    plans, graph = Plans(sms, batch), TypedGraph(model)
    ops, uncovered = recognise(graph)
    if not uncovered:  # so `ops` has every reader of the stem
        ops = with_pooled_stem(ops, [graph.read(each).stored for each in graph.outputs])
    whole = None if uncovered else _plan_to_outputs(plans, graph, ops, for_tensorrt=False)
    # TensorRT keeps the backbone. (A plugin's input cannot be uint8, so it must keep the stem.)
    later = None if uncovered else _plan_to_outputs(plans, graph, _after_the_backbone(ops), True)
    joins = [later] if later else _runs_of_fused_ops(plans, graph, ops)
    return Compiled(list(plans.plans.values()), joins, whole), plans


def without_kernel(model: onnx.ModelProto) -> list[str]:
    """The nodes that no op covers: products first, and plumbing only if there is nothing else."""
    nodes = recognise(TypedGraph(model))[1]
    nodes = [node for node in nodes if node.op_type not in PLUMBING] or nodes
    nodes.sort(key=lambda node: node.op_type not in ("Conv", "MatMul"))
    return [node.name.split("@")[0] or node.name.lstrip("@") for node in nodes]


def _after_the_backbone(ops: Sequence[MatchedOp]) -> list[MatchedOp]:
    later: list[MatchedOp] = []
    made: set[str] = set()
    for op in ops:
        if op.node.kind not in BACKBONE or any(each.stored in made for each in op.inputs):
            later.append(op)
            made.update(op.outputs, op.parts)
    return later


def _plan_to_outputs(
    plans: Plans, graph: TypedGraph, ops: list[MatchedOp], for_tensorrt: bool
) -> Join | None:
    """Joins the ops into one plan that writes the graph's outputs."""
    stored, outputs = graph.read("logits").stored, {"logits": port_of(graph.model, "logits")}
    if not any(stored in op.outputs for op in ops):
        return None
    if "mask" in graph.outputs:
        ops = [_renamed(op, "logits", "logits:map") for op in (*ops, logits(graph))]
        logits_node = replace(ops[-1].node, attributes={"optional": not for_tensorrt})
        ops[-1] = replace(ops[-1], node=logits_node, outputs=["logits"])
        outputs["mask"] = mask = port_of(graph.model, "mask")
        if not for_tensorrt:  # TensorRT 10.3 rejects uint8 here, and is never asked for confidence
            outputs |= {"mask": replace(mask, dtype="uint8"), CONFIDENCE: Port(mask.shape)}
            ops = [
                replace(op, outputs=["mask", CONFIDENCE]) if "mask" in op.outputs else op
                for op in ops
            ]
    else:  # a classifier's last launch writes the FP32 logits itself
        ops = [_renamed(op, stored, "logits") for op in ops]
    if not for_tensorrt:
        return plans.join(ops, {"images": graph.port("images")}, outputs)
    return _as_plugin(plans, graph, ops, outputs)


def _runs_of_fused_ops(plans: Plans, graph: TypedGraph, ops: Sequence[MatchedOp]) -> list[Join]:
    """Makes a plugin of each run of fused ops, and of the class map. TensorRT runs the rest."""
    nodes = {node.name: node for node in graph.model.graph.node}
    joinable = {name for name, node in graph.fused.items() if node.inputs[0].dtype == "float16"}
    joins = []
    for run in neighbours(nodes.values(), joinable):
        run_ops = []
        for name in run:
            fused, node = graph.fused[name], nodes[name]
            reads = [StoredTensor(each, each) for each in node.input[: len(fused.inputs)]]
            run_ops.append(MatchedOp(name, fused, reads, node.output, [name]))
        wanted = {each for node in nodes.values() if node.name not in run for each in node.input}
        outputs = {op.outputs[0]: op.node.output for op in run_ops if op.outputs[0] in wanted}
        joins.append(_as_plugin(plans, graph, run_ops, outputs))
    for op in ops:
        if op.node.kind == "ClassMap":
            joins.append(_as_plugin(plans, graph, [op], {"mask": op.node.output}))
    return list(filter(None, joins))


def _as_plugin(
    plans: Plans, graph: TypedGraph, ops: Sequence[MatchedOp], outputs: dict[str, Port]
) -> Join | None:
    """A plugin reads its inputs after any Cast or DequantizeLinear. None unless they are FP16."""
    made = {name for op in ops for name in (*op.outputs, *op.parts)}
    inputs, rewired = {}, []
    for op in ops:
        reads, ports = list(op.inputs), list(op.node.inputs)
        for at, read in enumerate(reads):
            if read.stored not in made:
                ports[at] = inputs[read.name] = port_of(graph.model, read.name)
                reads[at] = StoredTensor(read.name, read.name)
        rewired.append(replace(op, inputs=reads, node=replace(op.node, inputs=ports)))
    if any(port.dtype != "float16" for port in inputs.values()):
        return None
    return plans.join(rewired, inputs, outputs)


def _renamed(op: MatchedOp, old: str, new: str) -> MatchedOp:
    reads = [replace(each, stored=new) if each.stored == old else each for each in op.inputs]
    return replace(op, inputs=reads, outputs=[new if each == old else each for each in op.outputs])


def neighbours(nodes: Iterable[onnx.NodeProto], joinable: Collection[str]) -> list[list[str]]:
    """Groups connected joinable nodes into runs, so that no path leaves a run and re-enters it."""
    runs: list[list[str]] = []
    inside: set[str] = set()  # the outputs of the current run's nodes
    beyond: set[str] = set()  # tensors that nodes outside the run compute from `inside`
    for node in nodes:
        if node.name in joinable:
            if inside.isdisjoint(node.input) or beyond.intersection(node.input):
                runs.append([])
                inside, beyond = set(), set()
            runs[-1].append(node.name)
            inside.update(node.output)
        elif inside.intersection(node.input) or beyond.intersection(node.input):
            beyond.update(node.output)
    return runs
