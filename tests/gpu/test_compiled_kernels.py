"""Every tactic, as it is compiled for this GPU, against float64."""

import os

import pytest

from tests.support.kernel_cases import QUICK, STANDARD, VIT, by_title
from tokenrt.plugins.check import REPEATS, all_cases, case_checks, run_twins, twins_miss
from tokenrt.plugins.testing import standard_cases as standard
from tokenrt.plugins.testing.torch_ops import open_gpu

SMALL = QUICK + STANDARD + VIT
EVERYWHERE = [
    QUICK[1],
    QUICK[4],
    QUICK[9],
    standard.convolution((128, 9, 15), 128, 3, 1, (True,) * 3),
]
ON_ORIN = [QUICK[at] for at in (0, 5, 13, 15)] + STANDARD[2:5] + STANDARD[9:11] + VIT[:3]


@pytest.fixture(scope="module")
def device(gpu):
    return open_gpu()


@pytest.mark.parametrize(
    "case",
    by_title(EVERYWHERE)
    + by_title(ON_ORIN, pytest.mark.quick_on("orin-nano"))
    + by_title(
        [each for each in SMALL if not any(each is other for other in EVERYWHERE + ON_ORIN)]
        + all_cases(),
        pytest.mark.slow,
    ),
)
def test_every_tactic_matches_float64_at_batch_1_and_3(device, case):
    # Repeats look for races, and the software GPU runs the same way every time.
    checks = case_checks(device, [case], 0 if "SOFTGPU" in os.environ else REPEATS)
    assert len(checks) >= 2
    assert not {title: problem for title, check in checks.items() if (problem := check())}


def test_inline_ptx_matches_its_plain_twins(device):
    assert twins_miss(*run_twins(device)) is None
