"""What a bundle's launch plans read and write, and whether one of them covers the whole graph."""

import onnx

from tokenrt.bundle import CONSTANTS, GRAPH, Bundle, format1
from tokenrt.bundle.fused import fused_nodes
from tokenrt.bundle.launch_plan import Join


def read_constants(bundle: Bundle) -> dict[Join, bytes]:
    """The bytes that each plan reads through its constants pointer."""
    compiled = bundle.compiled
    joins = [*compiled.plugins, *filter(None, [compiled.whole])]
    if bundle.manifest.format == 1:
        nodes = fused_nodes(onnx.load_from_string(bundle.read(GRAPH)))
        return {join: format1.pack_constants(nodes[join.nodes[0]].constants) for join in joins}
    content = bundle.read(CONSTANTS)
    return {join: content[slice(*join.constants)] for join in joins}


def ends_of(join: Join, model: onnx.ModelProto) -> tuple[list[str], list[str]]:
    """The graph's tensors that a plan reads, and those that it writes."""
    if join.outputs:
        return list(join.inputs), list(join.outputs)
    node = next(each for each in model.graph.node if each.name == join.nodes[0])  # format 1
    stored = {each.name for each in model.graph.initializer}
    return [each for each in node.input if each not in stored], list(node.output)


def whole_plan_obstacle(bundle: Bundle, sm: int | None = None) -> str | None:
    """Why our kernels cannot run all of this bundle (on this SM); None if they can."""
    manifest = bundle.manifest
    if manifest.precision == "fp32":
        return "the kernels are FP16 and INT8, and it is FP32"
    if manifest.format == 1:
        return "it is of format 1, which has kernels only for the blocks; run `make engine` again"
    if missing := manifest.without_kernel:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        return f"there is no kernel for {', '.join(missing[:3])}{more}"
    if manifest.plugins == "off":
        return "it was made with PLUGINS=off"
    if not bundle.compiled.whole:
        return "its tensors are too large for the kernels at this BATCH"
    if sm is not None and not bundle.compiled.cubins_for(sm):
        return f"it has no kernels for SM {sm}; add it with TARGET"
    return None
