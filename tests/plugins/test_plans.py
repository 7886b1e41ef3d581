"""Joined plans: what is joined, the workspace, and whole networks in the interpreter."""

import json
import shutil
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from onnx import helper

import tokenrt
from tests.support import ROOT
from tests.support.damage import damaged, doubling, zeroing
from tests.support.interpreter import graph_of, run_whole
from tests.support.memory_accesses import Accesses
from tests.support.networks import export, photos, seeded, write_images
from tokenrt import TokenrtError
from tokenrt.backends.cpu import CpuBackend
from tokenrt.bundle import CONSTANTS, PRECISION, PROBE, open_bundle
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.launch_plan import TacticChoice
from tokenrt.bundle.probe import Probe, logit_noise, probe_images
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.calib.lower import lower
from tokenrt.calib.record import Calibration, read_calibration
from tokenrt.options import BuildOptions
from tokenrt.pipeline.models import ceit
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages import flow
from tokenrt.plugins.planner import launch_plans
from tokenrt.plugins.planner.joining import neighbours, plan_graph
from tokenrt.plugins.planner.workspace import place_buffers
from tokenrt.plugins.planning import Buffer, Call, Step, Tactic, View
from tokenrt.utils.files import digest


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("batch", [1, 8, 64, 256])
def test_ceit_is_one_plan_of_at_most_105_launches_on_every_gpu(build, precision, batch):
    compiled, plans = plan_graph(graph_of(build("ceit_t", precision)), batch, ARCHITECTURES)
    whole = compiled.plan(compiled.whole)
    assert whole.launch_counts[1] <= 105
    assert [len(join.nodes) for join in (compiled.whole, *compiled.plugins)] == [27, 26]
    for sm in ARCHITECTURES:
        assert all(whole.tactics_within({name for name, each in plans.wanted if each == sm}))
    # The stem's three tensors are the most that is ever needed at once.
    assert whole.workspace <= (1.22e6 if precision == "int8" else 2.44e6)


def test_each_gpu_gets_only_the_tactics_that_suit_it(build):
    def functions(sm, batch):
        plans = plan_graph(graph_of(build("ceit_t", "int8")), batch, [sm])[1]
        return {each.function for each in plans.kernels.values()}

    assert "attend_once" in functions(90, 1) - functions(87, 1) - functions(90, 64)
    assert "normalise" in functions(87, 1) & functions(90, 64) - functions(90, 1)


def test_a_plan_never_holds_a_way_out_and_back_in():
    def runs(*edges):  # capitals have kernels
        nodes = [helper.make_node("Op", list(inputs), [name], name) for name, inputs in edges]
        return ["".join(run) for run in neighbours(nodes, {n for n, _ in edges if n.isupper()})]

    assert runs(("A", "x"), ("s", "A"), ("B", "A"), ("C", "B")) == ["ABC"]
    assert runs(("A", "x"), ("s", "A"), ("t", "s"), ("B", "At"), ("C", "B")) == ["A", "BC"]
    assert runs(("A", "x"), ("B", "x"), ("C", "AB")) == ["A", "BC"]


def test_tensors_past_32_bits_are_left_to_tensorrt(tiny, monkeypatch):
    monkeypatch.setattr(launch_plans, "MOST_ELEMENTS", 30_000)
    compiled = plan_graph(graph_of(tiny("whole", "fp16")), 2, [87])[0]
    assert not compiled.whole and len(compiled.plugins) == 1


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_buffers_that_are_needed_at_once_never_share_memory(wanted):
    buffers = {Buffer("workspace", "int8", size): sorted(ends) for size, *ends in wanted}
    named = [tuple(View(b) for b, ends in buffers.items() if at in ends) for at in range(10)]
    places, size = place_buffers([Step(1, [Tactic([Call(None, (), 0, each)])]) for each in named])
    for at in range(10):
        memory = np.zeros(size, int)
        for buffer, (first, last) in buffers.items():
            memory[places[buffer] : places[buffer] + buffer.nbytes] += first <= at <= last
        assert memory.max() <= 1
        assert memory.sum() == sum(b.nbytes for b, (i, j) in buffers.items() if i <= at <= j)


def writers_seen(model, images, tactic, monkeypatch, place):
    """For each launch, which launch last wrote each byte of the workspace that it reads."""
    with monkeypatch.context() as patches:
        patches.setattr(launch_plans, "place_buffers", place)
        accesses = Accesses(patches)
        run_whole(model, images, tactic)
    writer, seen = np.full(place.size * len(images), -1), []

    def offsets(touched):
        every = np.concatenate([part for parts in touched.values() for part in parts])
        every -= accesses.addresses.workspace
        return every[(every >= 0) & (every < len(writer))]

    for at, launch in enumerate(accesses.launches):
        seen.append(writer[offsets(launch.read)])
        writer[offsets(launch.write)] = at
    return np.concatenate(seen)


@pytest.mark.parametrize("tactic", [0, 2])  # the loop-free kernels, and the plain scheme
def test_no_reused_buffer_is_overwritten_while_it_is_still_to_be_read(tiny, monkeypatch, tactic):
    """Every byte that is read comes from the same launch as it would if no memory were reused."""
    bundle = tiny("whole", "int8")
    model, images = graph_of(bundle), probe_images(bundle.manifest.size)[:2]

    def layout(change):
        def place(steps):
            places, size = change(*place_buffers(steps))
            place.size = max(size, getattr(place, "size", 0))
            return places, size

        return writers_seen(model, images, tactic, monkeypatch, place)

    def apart(places, _):
        ends = np.cumsum([0, *(256 * -(-each.nbytes // 256) for each in places)]).tolist()
        return dict(zip(places, ends, strict=False)), ends[-1]

    def stack_shares(places, size):  # the class tokens' stack is needed from first to last
        return {b: 0 if b.elements == 3 * 64 else at for b, at in places.items()}, size

    expected = layout(apart)
    assert expected.min() >= 0  # nothing is read before it is written
    assert np.array_equal(layout(lambda *as_planned: as_planned), expected)
    assert not np.array_equal(layout(stack_shares), expected)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_interpreter_runs_a_bundles_own_plan(tiny, precision):
    bundle = tiny("whole", precision, plugins="auto", target="orin", batch=2)
    model, frames = tokenrt.load(bundle.folder, "interpreter"), photos(2)
    assert model.backend.plan == bundle.compiled.plan(bundle.compiled.whole)
    assert model.backend.constants == read_constants(bundle)[bundle.compiled.whole]
    got, expected = (
        np.array([each.logits for each in each_model.predict_batch(frames)])
        for each_model in (model, tokenrt.load(bundle.folder, "cpu"))
    )
    assert logit_noise(got, expected) < {"fp16": 0.005, "int8": 0.03}[precision]


def test_the_interpreter_serves_the_commands(tiny, cli, tmp_path):
    folder = tiny("whole", "fp16", plugins="auto", target="orin", batch=2).folder
    write_images(tmp_path / "in", 1)
    said = cli("video", folder, "--source=in", "--results=r.jsonl", "--backend=interpreter")
    assert "interpreter" in said and "label" in (tmp_path / "r.jsonl").read_text()


def test_any_mix_of_precisions_is_one_plan(tiny, common, tmp_path):
    stored = read_calibration(tiny("whole", "int8").folder / PRECISION)
    graph = flow.rewritten(resolve(BuildOptions(onnx=common / "whole.onnx"), tmp_path / "b")).result
    images, random = probe_images(graph.size)[:2], np.random.default_rng(0)
    for share in (0.5, 0.5, 1):
        choices = {
            name: replace(
                choice,
                precision="int8" if name in stored.ranges and random.random() < share else "fp16",
                smoothing=str(random.choice(["none", "none", "0.8"])),
            )
            for name, choice in stored.choices.items()
        }
        model = lower(graph.content, "int8", stored.choosing(choices)).model
        logits = run_whole(model, images)
        assert logit_noise(logits, CpuBackend(model, True).run(images)["logits"]) < 0.03


def test_backends_that_need_one_plan_say_why_there_is_none(tiny):
    for bundle, cause in (
        (tiny("ceit", "fp16"), "no kernel for stem.0, stem.2, "),
        (tiny("whole", "fp32"), "it is FP32"),
        (tiny("whole", "fp16"), "PLUGINS=off"),
        (open_bundle(ROOT / "tests/stored/format-1/bundle"), "format 1"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            tokenrt.load(bundle.folder, "interpreter")


def test_damaged_plans_or_constants_are_refused(tiny, tmp_path):
    made = tiny("whole", "fp16", plugins="auto", target="orin", batch=2)
    folder = shutil.copytree(made.folder, tmp_path / "bundle")
    (folder / CONSTANTS).write_bytes(b"0")
    with pytest.raises(TokenrtError, match=r"constants\.bin is missing or damaged"):
        read_constants(open_bundle(folder))
    (folder / "plans.json").write_text("{}")
    with pytest.raises(TokenrtError, match=r"plans\.json is missing or damaged"):
        open_bundle(folder)


def test_choices_that_earlier_releases_recorded_still_overlap():
    assert msgspec.json.decode(b"[2, false]", type=TacticChoice) == TacticChoice(
        2, early=False, overlaps=True
    )


def test_format_1_keeps_its_launches_and_constants():
    bundle = open_bundle(ROOT / "tests/stored/format-1/bundle")
    stored = json.loads((bundle.folder / "manifest.json").read_text())
    compiled, constants = bundle.compiled, read_constants(bundle)
    assert {join.nodes[0]: join.plan for join in compiled.plugins} == stored["fused"]
    for plan, old in zip(compiled.plans, stored["plans"], strict=True):
        launches = [
            [
                {
                    "kernel": each.kernel,
                    "grid": list(each.programs(5)[:2]),
                    "arguments": [{"space": s, "place": a + b} for s, a, b in each.arguments],
                }
                for each in tactic
            ]
            for tactic in plan.steps[0]
        ]
        assert launches == old["tactics"]
    # As the first release packed them.
    assert [digest(each) for each in constants.values()] == [
        "46ed4fc5c5ebe19decc3",
        "f0359b51f0a4308a592d",
    ]


def test_a_stem_that_overflows_fp16_is_still_one_plan(tmp_path, build):
    with patch.object(ceit, "DEPTH", 2):
        network = seeded(ceit.CeiT(64, 20, (32, 48)))
        for tensor in (network.i2t.backbone.bn.weight, network.i2t.backbone.bn.bias):
            tensor.data[:3] *= 1e6
        network.i2t.proj.weight.data[:, :3] /= 1e6
        path = export(network, tmp_path / "wide.onnx", size=(32, 48))
    for precision, calib in (("fp16", None), ("int8", write_images(tmp_path / "photos", 10))):
        bundle = build(None, precision, onnx=path, calib=calib)
        assert any("stay FP32." in note for note in bundle.manifest.notes)
        probe = Probe.decode(bundle.read(PROBE))
        noise = logit_noise(run_whole(graph_of(bundle), probe.images[:3]), probe.logits[:3])
        assert noise < {"fp16": 0.005, "int8": 0.05}[precision]


def test_stored_ranges_that_name_a_node_now_fused_still_keep_it_fp32(tiny, common, tmp_path):
    tiny("whole", "fp16")
    graph = flow.rewritten(resolve(BuildOptions(onnx=common / "whole.onnx"), tmp_path / "b")).result
    lowered = lower(graph.content, "fp16", Calibration(keep_fp32=["lca.norm2.LayerNormalization"]))
    assert lowered.unfused == ["classhead0"]
    assert {each.precision for each in lowered.layers if "feedforward" in each.name} == {"fp32"}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["ceit_t", "vt_r18", "vt_fpn_r18"])
def test_a_demo_passes_its_probe_in_the_interpreter(build, name, precision):
    bundle = build(name, precision, plugins="auto", target="orin")
    backend = tokenrt.load(bundle.folder, "interpreter").backend
    assert Probe.decode(bundle.read(PROBE)).mismatch(backend.run, 1) is None


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["zeroed", "doubled", "swapped"])
def test_a_damaged_network_fails_its_probe_on_the_kernels(build, fault):
    bundle = build("ceit_t", "int8")
    changes = {"zeroed": zeroing(5), "doubled": doubling("leff4/expand.weight_scale")}
    model, order = damaged(bundle, changes.get(fault)), -1 if fault == "swapped" else 1
    whole = Probe.decode(bundle.read(PROBE))
    probe = Probe(whole.images[-2:], whole.logits[-2:], whole.masks, whole.tolerance)  # it is slow
    assert probe.mismatch(lambda images: {"logits": run_whole(model, images[..., ::order])}, 1)
