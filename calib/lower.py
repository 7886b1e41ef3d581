"""The rewritten FP32 graph at a given precision."""

from collections import defaultdict
from dataclasses import dataclass

import onnx

from tokenrt import plugins
from tokenrt.bundle.fused import KEEPS_FP32
from tokenrt.bundle.manifest import LayerSummary
from tokenrt.calib.fp16 import convert_to_fp16
from tokenrt.calib.int8 import quantise
from tokenrt.calib.layers import GraphLayer, open_with_layers
from tokenrt.calib.record import Calibration, LayerChoices
from tokenrt.errors import TokenrtError
from tokenrt.graphs.groups import OpenGraph, close_graph, group_of, layer_of, role_of
from tokenrt.graphs.nodes import prune
from tokenrt.graphs.protos import to_model
from tokenrt.types import Precision

WORTH_EXPLAINING = 0.05  # the share of multiply-adds that is not INT8


@dataclass(frozen=True)
class Lowered:
    model: onnx.ModelProto
    layers: list[LayerSummary]
    unfused: list[str]
    why_not_int8: str


def lower(rewritten: bytes, precision: Precision, calibration: Calibration) -> Lowered:
    opened, layers = open_with_layers(rewritten)
    choices = _checked_choices(opened, layers, calibration, precision)
    asked = calibration.choices if precision == "int8" else {}
    asked_fp32 = _fp32_names(opened, {name for name in asked if asked[name].precision == "fp32"})
    keep_fp32 = asked_fp32 | _fp32_names(opened, set(calibration.keep_fp32))
    types: dict[str, Precision] = {
        name: "fp32" if precision == "fp32" or name in keep_fp32 else "fp16" for name in layers
    }
    types |= {name: "int8" for name, choice in choices.items() if choice.precision == "int8"}
    unfused: list[str] = []
    if precision == "fp32":
        opened.groups.clear()
    else:
        unfused = _unfuse_overflowing(opened, keep_fp32, asked_fp32)
        fp32_nodes = {id(node) for node in opened.graph.nodes if layer_of(node) in keep_fp32}
        fp32_nodes |= quantise(opened, layers, calibration.choosing(choices))
        convert_to_fp16(opened, fp32_nodes)
    summary = [
        LayerSummary(name, types[name], each.multiply_adds, calibration.sensitivity.get(name))
        for name, each in layers.items()
    ]
    why = _why_not_int8(summary, layers, calibration) if precision == "int8" else ""
    model = close_graph(opened)
    outside = (node for node in opened.graph.nodes if group_of(node) not in opened.groups)
    if any(layer_of(node) in keep_fp32 for node in outside):
        model.metadata_props.add(key=KEEPS_FP32)
    return Lowered(model, summary, unfused, why)


def _why_not_int8(
    summary: list[LayerSummary], layers: dict[str, GraphLayer], calibration: Calibration
) -> str:
    """Empty if nearly all of the work is INT8."""

    def reason(layer: LayerSummary) -> str:
        if layer.precision == "fp32":
            return "is kept in FP32"
        if not layers[layer.name].can_be_int8:
            return "is in grouped layers, which get no tensor cores"
        if calibration.custom:
            return "is as the precision file says"
        if layer.sensitivity is not None:
            return "fell back to FP16 to keep accuracy, which MAX_DROP can trade"
        return "is in layers so small that converting to INT8 would cost more than it saves"

    total, shares = sum(each.multiply_adds for each in summary), defaultdict[str, float](float)
    for layer in (each for each in summary if each.precision != "int8"):
        shares[reason(layer)] += layer.multiply_adds / total
    if sum(shares.values()) < WORTH_EXPLAINING:
        return ""
    largest = sorted(shares.items(), key=lambda each: -each[1])
    parts = "; ".join(f"{share:.1%} {text}" for text, share in largest if share >= 0.0005)
    return f"Of the multiply-adds, {parts}."


def quantised_only(rewritten: bytes, calibration: Calibration) -> onnx.ModelProto:
    """The graph with INT8 where chosen and FP32 elsewhere, for calibration's many trials."""
    opened, layers = open_with_layers(rewritten)
    quantise(opened, layers, calibration)
    prune(opened.graph)
    return to_model(opened.graph.nodes, opened.graph.inputs, opened.graph.outputs)


def _checked_choices(
    opened: OpenGraph, layers: dict[str, GraphLayer], calibration: Calibration, precision: str
) -> LayerChoices:
    if precision != "int8":
        return {}
    choices = {name: each for name, each in calibration.choices.items() if name in layers}
    replaced_by = {name: key for key, group in opened.groups.items() for name in group.replaces}
    for name, choice in calibration.choices.items():
        if name not in layers and name not in replaced_by:
            raise TokenrtError(f"The precision file names {name}, which is no layer of this model.")
        if name not in layers and choice.precision != "int8":
            # A fused op has since merged this layer. Its first layer takes the higher precision.
            inside = (key for key in layers if group_of(layers[key].node) == replaced_by[name])
            first = next(inside, None)
            if first is not None and choices.get(first, choice).precision == "int8":
                choices[first] = choice
    for name, choice in choices.items():
        ranges = calibration.ranges.get(name)
        fits = ranges and len(ranges.mean) == layers[name].weight.shape[1]
        if choice.precision == "int8" and not fits:
            raise TokenrtError(f"The precision file has no ranges that fit {name}. Give CALIB.")
    return choices


def _fp32_names(opened: OpenGraph, keep_fp32: set[str]) -> set[str]:
    """Stored names may include a node that a fused op has since replaced. Add all of that op."""
    gone = keep_fp32 - set(map(layer_of, opened.graph.nodes))
    groups = {name for name, group in opened.groups.items() if gone.intersection(group.replaces)}
    return keep_fp32 | {layer_of(node) for node in opened.graph.nodes if group_of(node) in groups}


def _unfuse_overflowing(opened: OpenGraph, keep_fp32: set[str], asked_fp32: set[str]) -> list[str]:
    """A fused op stores FP16, so one whose stored values overflow goes back to standard nodes."""
    unfused = []
    for name, group in list(opened.groups.items()):
        members = [node for node in opened.graph.nodes if group_of(node) == name]
        held_in_fp32 = plugins.op_of(group.kind).roles("KEEP_FP32")
        if not asked_fp32.intersection(map(layer_of, members)):
            held_in_fp32 |= plugins.op_of(group.kind).roles("RESCALED")
        # A neighbour in FP32 means that one of the op's inputs, or its output, overflows.
        neighbours = [*members[-1].outputs[0].outputs, *(n for x in group.inputs for n in x.inputs)]
        stored = [node for node in members if role_of(node) not in held_in_fp32]
        has_fp32_member = any(layer_of(node) in keep_fp32 for node in members)
        if has_fp32_member and any(layer_of(node) in keep_fp32 for node in (*stored, *neighbours)):
            del opened.groups[name]
            unfused.append(name)
    return unfused
