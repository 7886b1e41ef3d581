"""The GPU benchmarks' own logic, on the CPU at toy sizes. Nothing here is timed."""

import torch

from tokenrt.benchmarks import compiled_peer, counts
from tokenrt.bundle.launch_plan import Cubin
from tokenrt.pipeline.models import ceit


def test_the_peer_computes_what_the_model_does():
    peer, images = compiled_peer.peer_module("ceit_t", 7), torch.randn(1, 3, 224, 224)
    model = ceit.CeiT(192, 7, (224, 224)).eval()
    model.load_state_dict(peer.state_dict())
    with torch.no_grad():
        traced = torch.compile(peer, backend="eager", fullgraph=True)
        torch.testing.assert_close(traced(images), model(images), atol=1e-4, rtol=0)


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
