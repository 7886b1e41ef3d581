"""The GPU benchmarks' own logic, on the CPU at toy sizes. Nothing here is timed."""

import json

import torch

import tokenrt
from tokenrt.bench import publish
from tokenrt.benchmarks import compiled_peer, counts, frames, gpu
from tokenrt.children import ChildError
from tokenrt.kernels.plan import Cubin
from tokenrt.pipeline.models import ceit


def test_the_peer_computes_what_the_model_does():
    peer, images = compiled_peer.peer_module("ceit_t", 7), torch.randn(1, 3, 224, 224)
    model = ceit.CeiT(192, 7, (224, 224)).eval()
    model.load_state_dict(peer.state_dict())
    with torch.no_grad():
        traced = torch.compile(peer, backend="eager", fullgraph=True)
        torch.testing.assert_close(traced(images), model(images), atol=1e-4, rtol=0)


def test_the_headline_comes_first_and_a_crash_or_the_deadline_costs_one_table(
    monkeypatch, tmp_path
):
    outcomes = iter([[{"us": 1.0}], ChildError("Inductor crashed"), [{"us": 2.0}]])

    def in_child(job, seconds):
        assert seconds <= gpu.SECONDS < 480
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        monkeypatch.setattr(gpu, "FEWEST_SECONDS", 30 if outcome[0]["us"] < 2 else 1000)
        return outcome

    monkeypatch.setattr(gpu, "gpu_present", lambda: True)
    monkeypatch.setattr(gpu, "find_gpu", lambda: gpu.Gpu("H100", 90, "13.0"))
    monkeypatch.setattr(gpu, "in_child", in_child)
    publish(gpu.tables("ceit"), tmp_path / "bench.json")
    tables = json.loads((tmp_path / "bench.json").read_text())["tables"]
    assert tables[0]["title"] == "H100: ceit_t, batch 1" and "8 SMs" in tables[2]["title"]
    assert [len(each["rows"]) for each in tables] == [1, 0, 1, 0, 0, 0, 0]
    assert "Inductor crashed" in tables[1]["method"] and "ran out" in tables[3]["method"]


def test_counts_cover_every_launch(tiny):
    bundle = tiny("whole", "fp16", plugins="auto", target="orin", batch=2)
    rows = counts.kernel_rows(bundle, 87)
    fewest, most = bundle.compiled.plan(bundle.compiled.whole).launch_counts
    assert fewest <= sum(row["launches"] for row in rows) <= most
    assert min(row["instructions"] for row in rows) > 20


def test_occupancy_takes_the_tightest_limit():
    assert counts.occupancy(Cubin("k", 90, "k", 128, 0, 32)) == 1
    assert counts.occupancy(Cubin("k", 90, "k", 256, 0, 255)) == 1 / 8
    assert counts.occupancy(Cubin("k", 87, "k", 128, 80 * 1024, 32)) == 1 / 6


def test_the_frame_rows_run_every_frame_of_every_source(tiny):
    one, many = (tokenrt.load(tiny("vt", "int8", batch=n).folder) for n in (1, 4))
    seen = []
    many.backend.run = lambda images, names, run=many.backend.run: (
        seen.extend(images) or run(images, names)
    )
    rows = frames.rows(one, many, (90, 160), 8)
    assert [row["path"] for row in rows] == ["predict", "the loop, 1 source", "the loop, 4 sources"]
    assert len(seen) == 2 * 8
