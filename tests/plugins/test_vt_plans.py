"""VT and ResNet as whole plans: what is joined, where INT8 stays INT8, and the mask."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional as F

from tests.support.interpreter import graph_of, interpreted, run_outputs
from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle import PROBE
from tokenrt.bundle.probe import Probe, logit_noise, probe_images
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.calib.cost import Costs
from tokenrt.calib.layers import open_with_layers
from tokenrt.calib.lower import lower
from tokenrt.calib.policy import affordable, with_fp16_fallback
from tokenrt.calib.record import Calibration
from tokenrt.options import BuildOptions
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages import flow
from tokenrt.plugins.planner.joining import plan_graph, without_kernel
from tokenrt.plugins.standard.graph import TypedGraph
from tokenrt.plugins.testing import standard_cases as standard

SMALL = "64x96"
DOWNSAMPLES = [f"layer{at}.0.downsample.0" for at in (2, 3, 4)]


@pytest.fixture(scope="module")
def small_fpn(common):
    """The demo segmenter's rewritten graph at a small size, and its stored ranges."""
    request = resolve(BuildOptions("vt_fpn_r18", size=SMALL), common / "small-fpn" / "bundle")
    return flow.rewritten(request).result, request.source.stored_ranges()


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["vt_fpn_r18", "vt_r18"])
def test_vt_is_one_plan_of_at_most_45_launches_on_every_gpu(build, name, precision):
    model = graph_of(build(name, precision))
    for batch in (1, 16):
        compiled, plans = plan_graph(model, batch, ARCHITECTURES)
        whole, (plugin,) = compiled.plan(compiled.whole), compiled.plugins
        assert whole.launch_counts[1] <= 45
        assert not any(node.startswith("layer") for node in plugin.nodes)
        for sm in ARCHITECTURES:
            assert all(whole.tactics_within({kernel for kernel, at in plans.wanted if at == sm}))


def test_no_full_size_logits_are_written(build):
    compiled = plan_graph(graph_of(build("vt_fpn_r18", "int8")), 1, [87])[0]
    whole, full_size = compiled.plan(compiled.whole), 11 * 352 * 480 * 2
    assert whole.workspace < 1.2 * full_size  # the stem's map and its input
    assert [(port.shape, port.dtype) for port in whole.outputs] == [
        ((11, 88, 120), "float32"),
        ((352, 480), "uint8"),
        ((352, 480), "float16"),
    ]
    assert whole.optional_outputs == {0, 2}


def float_writers(model):
    """The INT8 convolutions whose result does not go to a quantiser alone, and who reads it."""
    graph, found = TypedGraph(model), {}
    for conv in (node for node in model.graph.node if node.op_type == "Conv"):
        walk = graph.walk(conv)
        if graph.read(conv.input[0]).scale is not None and not walk.peek("QuantizeLinear"):
            walk.step("Add"), walk.step("Relu")
            readers = {each and each.op_type for each in graph.readers(walk.tensor)}
            if readers != {"QuantizeLinear"}:
                found[conv.name.split("@")[0]] = readers
    return found


def test_an_int8_backbone_stays_int8_to_its_end(build):
    segmenter = build("vt_fpn_r18", "int8")
    assert float_writers(graph_of(segmenter)) == {
        "layer4.1.conv2": {"Tokenizer", "Projector"},
        "pyramid.smooth.1.0": {"Resize"},
        "head": {None, "Resize"},
    }
    assert list(float_writers(graph_of(build("vt_r18", "int8")))) == ["layer3.1.conv2"]
    work = np.array(
        [(each.multiply_adds, each.precision == "int8") for each in segmenter.manifest.layers]
    )
    assert np.average(work[:, 1], weights=work[:, 0]) >= 0.95


def test_one_fp16_downsample_makes_a_float_writer_and_costs_more_than_its_arithmetic(small_fpn):
    graph, ranges = small_fpn
    model = lower(
        graph.content, "int8", ranges.choosing(with_fp16_fallback(ranges.choices, DOWNSAMPLES))
    )
    assert "QuantizeLinear" in float_writers(model.model)["layer1.1.conv2"]
    costs = Costs(*open_with_layers(graph.content))
    cheapest = costs.cheapest()
    assert cheapest.issuperset([*DOWNSAMPLES, "conv1", "head"])
    assert not any(part in name for name in cheapest for part in ("lateral", "widen", "projectors"))
    price = costs.of(cheapest - {DOWNSAMPLES[0]}) - costs.of(cheapest)
    assert price > 20 * costs.layers[DOWNSAMPLES[0]].multiply_adds / 200


def test_a_layer_returns_to_fp16_only_if_its_noise_is_worth_its_price(small_fpn):
    costs = Costs(*open_with_layers(small_fpn[0].content))
    quiet = dict.fromkeys(sorted(costs.cheapest()), 0.01)
    loud = Calibration(sensitivity=quiet | {"layer2.1.conv1": 0.2})
    assert affordable(loud, costs, 0.5)[0] == "layer2.1.conv1"
    assert not {"conv1", *DOWNSAMPLES}.intersection(affordable(loud, costs, 0.5))
    assert "layer2.1.conv1" not in affordable(loud, costs, 0.001)


@pytest.mark.parametrize("precision", ["int8", "fp16", "mixed"])
def test_the_segmenters_plan_gives_the_graphs_logits_mask_and_confidence(small_fpn, precision):
    """The mix is that of ranges stored by earlier releases, with one layer smoothed by itself."""
    (graph, ranges), images = small_fpn, probe_images((64, 96))[:2]
    if precision == "mixed":
        choices = with_fp16_fallback(ranges.choices, ["layer1.0.conv1", "head", *DOWNSAMPLES])
        choices["layer3.1.conv1"] = replace(choices["layer3.1.conv1"], smoothing="0.5")
        ranges, precision = ranges.choosing(choices), "int8"
    model = lower(graph.content, precision, ranges).model
    got = run_outputs(model, images, ["logits", "mask", "confidence"])
    expected = CpuBackend(model, True).run(images)
    assert logit_noise(got["logits"], expected["logits"]) < {"int8": 0.04, "fp16": 0.005}[precision]
    assert np.mean(got["mask"] != expected["mask"]) < 0.03
    shares = F.interpolate(torch.tensor(got["logits"]), (64, 96), mode="bilinear").softmax(1)
    np.testing.assert_allclose(got["confidence"], shares.amax(1), atol=2e-3)


@pytest.mark.parametrize("zoom", [1, 3, 4, 8])
def test_masks_line_up_at_all_four_edges(zoom):
    logits = torch.zeros(1, 5, 5, 7).half()
    logits[0, 0] = 0.5
    logits[0, 1, 0], logits[0, 2, -1] = 1.01, 1.02
    logits[0, 3, :, 0], logits[0, 4, :, -1] = 0.99, 0.98
    op = interpreted(standard.class_map((5, 5, 7), zoom).node)
    for choices in op.every_tactic():
        mask = op([logits], choices)[0].numpy()
        band, middle = zoom * 1, (2 * zoom + zoom // 2, 3 * zoom + zoom // 2)
        column, line = mask[:, middle[1]].tolist(), mask[middle[0]].tolist()
        assert column == [1] * band + [0] * (3 * zoom) + [2] * band
        assert line == [3] * band + [0] * (5 * zoom) + [4] * band


def test_the_largest_batch_of_masks_that_32_bits_can_index(build):
    model = graph_of(build("vt_fpn_r18", "int8"))
    most = (2**31 - 2**20) // (64 * 176 * 240)  # the stem's map is the largest
    assert plan_graph(model, most, [90])[0].whole and not plan_graph(model, most + 1, [90])[0].whole


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["vt_fpn_r50", "vt_r50", "resnet18"])
def test_random_weights_pass_their_probe_on_the_kernels(build, name, precision):
    bundle = build(name, precision, weights="random", size=SMALL)
    probe, model = Probe.decode(bundle.read(PROBE)), graph_of(bundle)
    names = [each.name for each in model.graph.output]
    assert not without_kernel(model)
    assert probe.mismatch(lambda images: run_outputs(model, images, names), 1) is None
