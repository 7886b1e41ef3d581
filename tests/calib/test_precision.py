"""Calibration, FP16's limits, the probe, and the accuracy budget."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from tests.support import ROOT
from tests.support.damage import damaged, doubling, zeroing
from tests.support.networks import SIZE, Ceit, export, seeded, write_images, write_masks
from tokenrt import TokenrtError
from tokenrt.backends.cpu import CpuBackend
from tokenrt.benchmarks.video import write_clip
from tokenrt.bundle import GRAPH, PRECISION, PROBE, open_bundle
from tokenrt.bundle.probe import Probe, logit_noise
from tokenrt.calib.images import sample_images
from tokenrt.calib.int8 import quantise_weight
from tokenrt.calib.measure import measure_ranges, smoothing_gain
from tokenrt.calib.record import read_calibration, to_calibration
from tokenrt.data.images import list_images
from tokenrt.options import BuildOptions
from tokenrt.pipeline import runner
from tokenrt.pipeline.build import existing_or_new, make_bundle
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.models.weights import load_network, save_network
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages import flow
from tokenrt.preprocess import USUAL_FITS
from tokenrt.report import make_report


def mismatch(bundle, change=None, frames=lambda images: images):
    backend = CpuBackend(damaged(bundle, change))
    return Probe.decode(bundle.read(PROBE)).mismatch(lambda images: backend.run(frames(images)), 1)


def test_the_probe_passes_the_graph_and_fails_each_kind_of_damage(build):
    bundle = build("ceit_t", "int8")
    assert mismatch(bundle) is None
    assert [leff for leff in range(11) if not mismatch(bundle, zeroing(leff))] == []
    assert mismatch(bundle, doubling("leff4/expand.weight_scale"))
    assert mismatch(bundle, frames=lambda images: images[..., ::-1].copy())


def test_the_probe_fails_a_wrong_mask_and_a_fault_at_the_largest_batch(tiny):
    bundle = tiny("vt", "fp16")
    probe, run = Probe.decode(bundle.read(PROBE)), CpuBackend.from_bundle(bundle).run
    assert probe.mismatch(run, 5) is None
    assert "batch 5" in probe.mismatch(lambda images: run(images[:1].repeat(len(images), 0)), 5)
    assert "mask" in probe.mismatch(
        lambda images: run(images) | {"mask": 0 * run(images)["mask"]}, 1
    )


def test_exact_fp16_rounds_and_overflows():
    nodes = [
        helper.make_node("Cast", ["images"], ["x"], to=TensorProto.FLOAT16),
        helper.make_node("Mul", ["x", "x"], ["square"]),
        helper.make_node("Sqrt", ["square"], ["root"]),
        helper.make_node("Cast", ["root"], ["logits"], to=TensorProto.FLOAT),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])]
        for name in ("images", "logits")
    ]
    values = np.float32([1000, 1.0001])
    for exact, expected in ((True, [np.inf, 1]), (False, values)):
        backend = CpuBackend(helper.make_model(helper.make_graph(nodes, "g", *ends)), exact)
        np.testing.assert_allclose(backend.run(values)["logits"], expected, rtol=1e-6)


def test_a_kernels_rounding_errors_cancel_and_dead_outputs_get_a_scale():
    weight = np.random.default_rng(0).normal(size=(8, 16, 9))
    weight[3] = 0
    steps, scales = quantise_weight(weight)
    errors = steps - weight / scales[:, None, None]
    assert np.abs(errors).max() < 1 and np.abs(errors.sum(2)).max() <= 0.5 + 1e-4
    assert (scales.astype(np.float16) > 0).all()


def test_dead_channels_and_black_frames_give_usable_ranges(tmp_path):
    network = seeded(Ceit(depth=1))
    for tensor in (network.stem[1].weight, network.stem[1].bias, network.blocks[0].n2.weight):
        tensor.data[:5] = 0
    graph = flow.rewritten(
        resolve(BuildOptions(onnx=export(network, tmp_path / "n.onnx")), tmp_path / "b")
    ).result
    for ranges in measure_ranges(graph.content, np.zeros((3, *SIZE, 3), np.uint8)).values():
        for variant in ranges.variants.values():
            assert np.isfinite(
                [*variant.amax.values(), *variant.error.values(), *variant.gain]
            ).all()
            assert min(variant.gain, default=1) > 0


@pytest.mark.parametrize("alpha", [0.5, 0.8])
def test_the_smoothing_is_modelopts_smoothquant(alpha):
    import modelopt.torch.quantization as mtq

    layer = seeded(torch.nn.Sequential(torch.nn.Linear(16, 8)))
    weight, rows = layer[0].weight.detach().numpy().copy(), torch.linspace(1, 40, 64).view(4, 16)
    config = {**mtq.INT8_SMOOTHQUANT_CFG, "algorithm": {"method": "smoothquant", "alpha": alpha}}
    theirs = mtq.quantize(layer, config, lambda model: model(rows))[0].input_quantizer
    ratios = (
        smoothing_gain(rows.numpy().max(0), weight[..., None], alpha)
        / theirs.pre_quant_scale.numpy()
    )
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-5)


def test_released_ranges_fit_a_graph_in_which_more_is_now_fused(build, tmp_path):
    stored = ROOT / "tests" / "stored" / "format-2"
    old = open_bundle(stored / "bundle")
    new = build(
        None, "int8", onnx=stored / "network.onnx", mean="imagenet", policy=old.folder / PRECISION
    )
    assert new.manifest.notes[0] == "Matched: 3 Attention, 3 LeFF, 2 Tokenizer."
    was, now = ({x.name: x.precision for x in each.manifest.layers} for each in (old, new))
    assert all(was[name] == now[name] for name in was.keys() & now.keys())
    assert list(now.values()).count("int8") >= 14
    assert Probe.decode(old.read(PROBE)).mismatch(CpuBackend.from_bundle(new).run, 1) is None
    edited = json.loads((old.folder / PRECISION).read_text())
    edited["choices"]["ceit.blocks.0.apart.1"]["precision"] = "fp16"  # the keys, now part of QKV
    (tmp_path / "edited.json").write_text(json.dumps(edited))
    merged = build(
        None, "int8", onnx=stored / "network.onnx", mean="imagenet", policy=tmp_path / "edited.json"
    )
    changed = {x.name: x.precision for x in merged.manifest.layers if x.precision != now[x.name]}
    assert changed == {"ceit.blocks.0.apart.0": "fp16"}
    keep_fp32 = json.loads((old.folder / PRECISION).read_text()) | {"wide": ["a.node"]}
    assert json.loads(to_calibration(keep_fp32, stored).encode()) == keep_fp32


def test_calibration_images(tmp_path, capsys, monkeypatch):
    def sample(path):
        return sample_images(path, USUAL_FITS["stretch"], SIZE)

    (tmp_path / "empty").mkdir()
    for folder, cause in (
        (tmp_path / "none", "no folder"),
        (tmp_path / "empty", "found 0"),
        (write_images(tmp_path / "few", 3), "found 3"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            sample(folder)
    folder = write_images(tmp_path / "some", 9)
    (folder / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    cv2.imwrite(str(folder / "black.png"), np.zeros((9, 9), np.uint8))
    assert len(sample(folder).images) == 9
    assert "Left out 1" in (said := capsys.readouterr().err) and "cut.jpg" in said
    assert len(sample(write_clip(tmp_path / "clip.mp4", (64, 96), 20)).images) == 20

    monkeypatch.setattr("tokenrt.calib.images.MOST", 12)
    for name, size in (("a", (40, 40)), ("b", (50, 50))):
        write_images(tmp_path / "sorted" / name, 30, size)
    first = set(sample(tmp_path / "sorted" / "a").fingerprints)
    monkeypatch.setattr("tokenrt.calib.images.MOST", 30)
    every_a = set(sample(tmp_path / "sorted" / "a").fingerprints)
    both = sample(tmp_path / "sorted").fingerprints
    assert first < every_a and 5 < len(every_a.intersection(both)) < 25
    assert both == sample(tmp_path / "sorted").fingerprints


def test_the_batch_does_not_change_the_scales(tiny):
    one, four = (
        read_calibration(tiny("vt", "int8", **each).folder / PRECISION)
        for each in ({}, {"batch": 4})
    )
    assert (one.ranges, one.choices) == (four.ranges, four.choices)


def test_a_convolution_its_add_and_its_relu_can_fuse(build):
    """Nothing stands between them, and the skip arrives in INT8 too."""
    bundle = build("vt_r18", "int8")
    nodes = onnx.load_from_string(bundle.read(GRAPH)).graph.node
    made_by = {name: node for node in nodes for name in node.output}
    int8 = {each.name for each in bundle.manifest.layers if each.precision == "int8"}
    adds = [each for each in nodes if each.op_type == "Add" and each.name.startswith("layer")]
    fusable = [each for each in adds if each.name.replace("Add", "conv2") in int8]
    assert len(adds) == 6 and len(fusable) >= 4
    for add in fusable:
        assert [made_by[name].op_type for name in add.input] == ["Conv", "DequantizeLinear"]
        assert [each.op_type for each in nodes if add.output[0] in each.input] == ["Relu"]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_values_beyond_fp16_stay_fp32(tmp_path, build, precision):
    network = seeded(Ceit("sdpa"))
    network.blocks[0].n1.weight.data[:3] *= 1e6
    network.blocks[0].n1.bias.data[:3] *= 1e6
    network.blocks[0].to_qkv.weight.data[:, :3] /= 1e6
    calib = write_images(tmp_path / "photos", 10) if precision == "int8" else None
    bundle = build(None, precision, onnx=export(network, tmp_path / "wide.onnx"), calib=calib)
    probe = Probe.decode(bundle.read(PROBE))
    logits = CpuBackend.from_bundle(bundle, exact_fp16=True).run(probe.images)["logits"]
    assert logit_noise(logits, probe.logits) < {"fp16": 0.005, "int8": 0.05}[precision]
    assert any(
        "stay FP32" in note and "attention0 native" in note for note in bundle.manifest.notes
    )


def with_outliers(path):
    """The demo CeiT, computing the same function with some channels 1,000 times larger."""
    network = load_network(MODELS["ceit_t"], MODELS["ceit_t"].demo_weights)
    model, few = network.module, [3, 17, 40]
    pairs = [(model.i2t.backbone.bn, few, model.i2t.proj)]
    for block in model.blocks:
        pairs += [
            (block.norm1, few, block.attn.qkv),
            (block.attn.qkv, [384 + 5, 384 + 99], block.attn.proj),
        ]
    with torch.no_grad():
        for before, channels, after in pairs:
            before.weight[channels] *= 1000
            before.bias[channels] *= 1000
            after.weight[:, [each % 192 for each in channels]] /= 1000
    torch.save(model.state_dict(), path)
    return network.labels


@pytest.mark.slow
def test_outlier_channels_cost_under_a_point(tmp_path, build, shared):
    (tmp_path / "labels.txt").write_text("\n".join(with_outliers(tmp_path / "outliers.pth")))
    data = shared / "data" / "imagenette"
    options = {"weights": str(tmp_path / "outliers.pth"), "labels": tmp_path / "labels.txt"}
    bundles = [build("ceit_t", each, **options) for each in ("fp32", "fp16")]
    bundles.append(build("ceit_t", "int8", calib=data, **options))
    for path in list_images(data / "val")[::5]:
        (tmp_path / "fifth" / path.parent.name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "fifth" / path.parent.name / path.name).symlink_to(path)
    report = make_report(
        [each.folder for each in bundles], tmp_path / "fifth", tmp_path, max_drop=1
    )
    assert report.rows[-1].int8_share >= 85


@pytest.fixture
def labelled(tiny, common, tmp_path):
    """Images labelled by the FP32 network itself, and a way to build with a budget on them."""
    write_masks(tiny, tmp_path, 60)

    def engine(max_drop=None, **options):
        options = BuildOptions(None, "int8", onnx=common / "vt.onnx", plugins="off", **options)
        data = None if max_drop is None else tmp_path / "data"
        return make_bundle(resolve(options, tmp_path / "bundle", data, max_drop))

    return engine


def test_a_budget_falls_back_only_as_far_as_it_needs(labelled, tmp_path):
    (tmp_path / "data" / "masks").symlink_to(
        (tmp_path / "data" / "masks").rename(tmp_path / "linked")
    )
    before = labelled(30).manifest.inputs
    cv2.imwrite(str(tmp_path / "linked" / "0.png"), np.full(SIZE, 255, np.uint8))
    loose = labelled(30).manifest
    assert loose.inputs != before
    assert "that the search did not use" in loose.notes[-1]
    most = float(re.search(r"to ([\d.]+)\)", loose.notes[-1])[1])
    assert 0 < labelled(most * 0.9).manifest.int8_share < loose.int8_share
    with pytest.raises(TokenrtError, match="cannot be met"):
        labelled(0)


def test_a_searched_or_edited_choice_is_kept_reused_and_never_lost(
    labelled, common, tmp_path, capsys
):
    searched = labelled(30)
    assert labelled().manifest == searched.manifest
    path = searched.folder / PRECISION
    record = json.loads(path.read_text())
    name = next(name for name, each in record["choices"].items() if each["precision"] == "int8")
    record["choices"][name]["precision"] = "fp16"
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(record, indent=1).replace("\n", "\r\n").encode())
    edited = labelled().manifest
    assert {each.name: each.precision for each in edited.layers}[name] == "fp16"

    assert labelled(calib=common / "photos").manifest.layers != edited.layers
    (copy,) = searched.folder.glob("precision.*.json")
    assert copy.name in capsys.readouterr().err
    assert (
        labelled(policy=shutil.copy(copy, tmp_path / "kept.json")).manifest.layers == edited.layers
    )
    record["choices"][name] = {"precision": "int4"}
    path.write_text(json.dumps(record))
    with pytest.raises(TokenrtError, match=r"precision\.json.*int4"):
        labelled()


def test_an_edited_choice_outlives_an_upgrade_and_is_checked_against_calib(
    labelled, common, tmp_path, monkeypatch
):
    path = labelled(calib=common / "photos").folder / PRECISION
    path.write_text(path.read_text().replace('"int8"', '"fp16"', 1))
    edited = labelled(calib=common / "photos").manifest
    monkeypatch.setattr(runner, "code_digest", lambda: "an upgrade")

    def use(calib):
        options = BuildOptions(None, "int8", onnx=common / "vt.onnx", calib=calib)
        return existing_or_new(resolve(options, path.parent))

    assert use(common / "photos").manifest == edited
    with pytest.raises(TokenrtError, match="other CALIB"):
        use(write_images(tmp_path / "others", 9))
    again = labelled(calib=common / "photos").manifest
    assert again.inputs != edited.inputs and again.layers == edited.layers
    other = labelled(calib=tmp_path / "others").manifest
    assert other.int8_share > edited.int8_share and "edited" not in other.notes[-1]


def test_an_edit_on_top_of_a_policy_is_kept_and_can_be_used(
    labelled, common, tmp_path, monkeypatch
):
    path = labelled(calib=common / "photos").folder / PRECISION
    given = {
        "calib": common / "photos",
        "policy": Path(shutil.copy(path, tmp_path / "policy.json")),
    }
    labelled(**given)
    path.write_text(path.read_text().replace('"int8"', '"fp16"', 1))
    edited = labelled(**given).manifest
    options = BuildOptions(None, "int8", onnx=common / "vt.onnx", **given)
    assert existing_or_new(resolve(options, path.parent)).manifest == edited
    monkeypatch.setattr(runner, "code_digest", lambda: "an upgrade")
    assert labelled(**given).manifest.layers == edited.layers


def test_int8_without_ranges_or_calib_is_an_error(tmp_path, build):
    network = load_network(MODELS["vt_r18"], MODELS["vt_r18"].demo_weights)
    save_network(replace(network, ranges=None), tmp_path / "mine.safetensors")
    with pytest.raises(TokenrtError, match="Add CALIB"):
        build(None, "int8", weights=str(tmp_path / "mine.safetensors"))
