"""Finds a head from its linear layer, and defines it."""

from dataclasses import dataclass, replace

import onnx_graphsurgeon as gs

from tokenrt.graphs.groups import Definition, Group
from tokenrt.graphs.nodes import (
    affine,
    epsilon_of,
    integers,
    is_constant,
    producer,
    sole_reader,
    source,
)
from tokenrt.plugins.matching import Match, define_norm, define_tokens, picked_token
from tokenrt.plugins.matching.linear import Linear, linear_before
from tokenrt.plugins.token_head import KIND


@dataclass(frozen=True)
class _Head:
    """It reads the mean of `count` tokens of `x`, from `first` on."""

    x: gs.Tensor
    first: int
    count: int
    norm: gs.Node
    is_norm_first: bool  # the LayerNorm comes before the mean
    layer: Linear

    def define(self, d: Definition, at: int) -> gs.Variable:
        y = define_tokens(d, f"tokens{at}", self.x, self.first, self.count)
        if self.is_norm_first:
            y = define_norm(d, f"norm{at}", y, self.norm)
        if self.count > 1:
            y = d.node("ReduceMean", f"mean{at}", y, integers(1))
        if not self.is_norm_first:
            y = define_norm(d, f"norm{at}", y, self.norm)
        return self.layer.define(d, f"head{at}", d.node("Reshape", f"flat{at}", y, integers(0, -1)))


def match(node: gs.Node) -> Match | None:
    if node.op != "MatMul" or len(node.outputs[0].shape) != 2:
        return None
    if not (head := _head_before(node.outputs[0])):
        return None
    heads, output = _with_second_head(head) or ([head], head.layer.output)

    def define(d: Definition) -> tuple[Group, gs.Tensor]:
        logits = [each.define(d, at) for at, each in enumerate(heads)]
        attributes = {f"first{at}": each.first for at, each in enumerate(heads)}
        attributes |= {"count": head.count, "is_norm_first": int(head.is_norm_first)}
        group = Group(KIND, {**attributes, "epsilon": epsilon_of(head.norm)}, [head.x])
        return group, d.node("Add", "sum", *logits) if len(logits) > 1 else logits[0]

    return Match([head.x], output, define)


def _head_before(logits: gs.Tensor) -> _Head | None:
    if not (found := linear_before(logits)):
        return None
    layer, pooled = found[0], source(found[1])
    late_norm = producer(pooled, "LayerNormalization")
    if not (tokens := _tokens_in(source(late_norm.inputs[0]) if late_norm else pooled)):
        return None
    x, first, count = tokens
    if late_norm and count == x.shape[1] > 1:  # the standard ops Mean and Linear cover this
        return None
    norm = late_norm or producer(x, "LayerNormalization")
    if not norm or not all(map(is_constant, norm.inputs[1:])) or x.shape[2] % 32:
        return None
    is_norm_first = not late_norm and count > 1
    return _Head(x if late_norm else norm.inputs[0], first, count, norm, is_norm_first, layer)


def _tokens_in(pooled: gs.Tensor) -> tuple[gs.Tensor, int, int] | None:
    """(x, first, count), if `pooled` is one token of `x`, or the mean of a run of them."""
    mean = producer(pooled, "ReduceMean")
    if mean and len(mean.inputs[0].shape) == 3:
        x, count = mean.inputs[0], mean.inputs[0].shape[1]
        cut = producer(x, "Slice")
        if cut and is_constant(cut.inputs[1]) and isinstance(cut.inputs[0].shape[1], int):
            x = cut.inputs[0]
            return x, int(cut.inputs[1].values.sum()) % x.shape[1], count
        return x, 0, count
    if picked := picked_token(pooled):
        return *picked, 1
    return (pooled, 0, 1) if list(pooled.shape[1:-1]) == [1] else None


def _with_second_head(head: _Head) -> tuple[list[_Head], gs.Tensor] | None:
    """DeiT's `(head(class token) + head_dist(distillation token)) / 2`, and its output."""
    if not (add := sole_reader(head.layer.output, "Add")) or head.count > 1:
        return None
    other = _head_before(next(each for each in add.inputs if each is not head.layer.output))
    if not other or other.x is not head.x or other.count > 1:
        return None
    if len(other.layer.bias) != len(head.layer.bias):
        return None
    heads, output = [head, other], add.outputs[0]
    if (scaling := sole_reader(output, "Mul")) and (step := affine(scaling)):
        heads = [replace(each, layer=each.layer.times(step[1])) for each in heads]
        output = scaling.outputs[0]
    return heads, output
