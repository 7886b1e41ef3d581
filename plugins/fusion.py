"""Replaces each match by its fused op, once the two have given the same numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt import plugins
from tokenrt.backends.cpu import open_session
from tokenrt.graphs.groups import Definition, Group, OpenGraph, group_of, layer_of
from tokenrt.graphs.nodes import LAYOUT_OPS, is_among, lengths, nodes_between, prune, replace_tensor
from tokenrt.graphs.protos import infer_shapes, to_model
from tokenrt.plugins.matching import PICKS, FarMissError, Match, NearMissError

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Miss:
    kind: str
    cause: str
    remedy: str
    is_far: bool = False


@dataclass
class Findings:
    matched: Counter[str] = field(default_factory=Counter)
    misses: dict[str, Miss] = field(default_factory=dict)  # by the node where the pattern started

    @property
    def notes(self) -> list[str]:
        """A note with the counts, and then one for each reason that subgraphs stayed native."""
        counts = ", ".join(f"{count} {kind}" for kind, count in self.matched.items())
        notes = [f"Matched: {counts or 'no fused op'}."]
        for miss, count in Counter(self.misses.values()).items():
            first = next(name for name, each in self.misses.items() if each == miss)
            places = f"1 place, {first}" if count == 1 else f"{count} places, from {first} on"
            notes.append(
                f"{miss.kind} stays native in {places}: {miss.cause}. To fuse it, {miss.remedy}."
            )
        return notes


def fuse(graph: gs.Graph) -> tuple[OpenGraph, Findings]:
    opened, findings = OpenGraph(graph), Findings()
    for kind, op in plugins.ops(is_fused=True).items():
        pattern = op.part("pattern")
        for node in list(graph.nodes):
            if not node.outputs or group_of(node):  # an earlier match took it
                continue
            anchor, name = node.name, f"{kind.lower()}{findings.matched[kind]}"
            try:
                if not (match := pattern.match(node)):
                    continue
                group, output = _checked_definition(graph, match, name)
            except Exception as error:  # a fault in a pattern costs only speed
                if anchor not in findings.misses or findings.misses[anchor].is_far:
                    findings.misses[anchor] = _miss(kind, error)
                prune(graph)
                continue
            _replace(opened, match, name, group, output)
            findings.matched[kind] += 1
    left = {node.name for node in graph.nodes}  # a later pattern may have fused a missed node
    findings.misses = {name: each for name, each in findings.misses.items() if name in left}
    return opened, findings


def _miss(kind: str, error: Exception) -> Miss:
    if isinstance(error, NearMissError):
        return Miss(kind, str(error), error.remedy, isinstance(error, FarMissError))
    cause = f"tokenrt's pattern failed with {type(error).__name__}"
    return Miss(kind, cause, "report this, with the ONNX file")


def _checked_definition(graph: gs.Graph, match: Match, name: str) -> tuple[Group, gs.Tensor]:
    """Adds the fused op's nodes beside those that it replaces. Nothing reads them yet."""
    if not all(isinstance(length, int) for each in match.sources for length in each.shape[1:]):
        raise NearMissError("the batch is not its input's first axis", "put the batch first")
    old = nodes_between(match.sources, match.output)
    group, output = match.define(Definition(graph, name))
    new = nodes_between(match.sources, output)
    others = [each for each in graph.inputs if not is_among(each, match.sources)]
    if any(is_among(x, others) for node in (*old, *new) for x in node.inputs):
        raise NearMissError("it also depends on other tensors")
    inside = {id(node) for node in (*old, *new)}
    for tensor in (each for node in old for each in node.outputs):
        outside = any(id(each) not in inside for each in tensor.outputs)
        read = outside or is_among(tensor, graph.outputs)
        if read and tensor is not match.output and not _is_view_of(tensor, match.sources):
            raise NearMissError(
                "another layer also reads a value from inside it",
                "let other layers read only its input and its output",
            )
    _compare(match, (old, new), output, batch=1 if graph.inputs[0].shape[0] == 1 else 2)
    kept = set(map(layer_of, new))
    group.replaces = [node.name for node in old if node.name not in kept]
    return group, output


def _replace(opened: OpenGraph, match: Match, name: str, group: Group, output: gs.Tensor) -> None:
    with opened.rewiring():
        replace_tensor(opened.graph, match.output, output)
    output.dtype, output.shape = match.output.dtype, match.output.shape
    opened.groups[name] = group
    prune(opened.graph)
    if any(each.shape is None for each in group.inputs) or not group_of(output.inputs[0]):
        infer_shapes(opened.graph)  # later patterns may read the new nodes outside the group


def _is_view_of(tensor: gs.Tensor, sources: Sequence[gs.Tensor]) -> bool:
    """A slice or a reshape of an input costs nothing to keep for its other reader."""
    while not is_among(tensor, sources):
        if not tensor.inputs or tensor.inputs[0].op not in LAYOUT_OPS | PICKS:
            return False
        tensor = tensor.inputs[0].inputs[0]
    return True


def _compare(
    match: Match, versions: tuple[list[gs.Node], list[gs.Node]], output: gs.Tensor, batch: int
) -> None:
    """Run the old nodes and the new ones on random inputs, and raise if their results differ."""
    random = np.random.default_rng(0)
    sources = {each.name: each for each in match.sources}
    feeds: dict[str, np.ndarray] = {}
    for name, tensor in sources.items():
        pairs = zip(lengths(tensor), tensor.shape, strict=True)
        shape = [length * (1 if isinstance(axis, int) else batch) for length, axis in pairs]
        if tensor.dtype == np.uint8:
            feeds[name] = random.integers(0, 256, shape, np.uint8)
        else:
            feeds[name] = random.standard_normal(shape, np.float32)
    results = []
    for nodes, last in zip(versions, (match.output, output), strict=True):
        model = to_model(nodes, list(sources.values()), [gs.Variable(last.name)])
        try:
            results.append(open_session(model, optimise=False).run(None, feeds)[0])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise NearMissError("its axes are not laid out as the fused op's are") from error
    before, after = results
    # The residual is the same on both sides, so the error is measured against the rest.
    residual = next(iter(feeds.values()))
    size = np.abs(before - residual if before.shape == residual.shape else before).max()
    if before.shape != after.shape or not np.abs(after - before).max() <= TOLERANCE * size + 1e-6:
        raise NearMissError("it computes something else: an axis or the tokens' order differs")
