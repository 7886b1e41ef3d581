"""What ptxas makes of the kernels."""

import re

import pytest

from tokenrt import plugins
from tokenrt.bundle.launch_plan import best_sm
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.cuda.operations import SCRATCH_PARAMETERS
from tokenrt.plugins.check import all_cases
from tokenrt.plugins.planner.compiler import compile_kernels, inspect_cubin, instructions
from tokenrt.plugins.planner.launch_plans import Plans
from tokenrt.plugins.testing import standard_cases as standard
from tokenrt.plugins.testing.torch_ops import plan_alone

SHIPPED = (
    "LeFF 192 14x14 int8",
    "Attention 192 197 int8",
    "ImageToTokens 192 224x224 int8",
    "Convolution 128x44x60 int8 128x44x60 int8 to 128x44x60 int8 by 3",
    "Tokenizers 64x88x120 int8 128x44x60 int8 to 32x256 float16",
    "ClassMap 11x88x120 float16 to 352x480 uint8",
    "Level 64x88x120 int8 8x64 float16 to 64x88x120 int8",
)
NO_PRODUCT = (
    *("merge_spans", "normalise", "mix", "max_pool", "lay_out_pixels", "pass_class_token"),
    *("class_map", "enlarge", "convert", "average", "channels_first", "lay_out_patches"),
)


def compiled(cases, sms, batch, **how):
    plans = Plans(sms, batch)
    for case in cases:
        plan_alone(plans, case.node)
    cubins = list(compile_kernels(plans.jobs, **how))
    assert len(cubins) == len(plans.jobs), "a kernel needs more memory than its SM has"
    return [(plans.kernels[cubin.kernel], cubin, image) for cubin, image in cubins]


def faults(kernel, cubin, image):
    elf, counts = inspect_cubin(image, "-elf"), instructions(image)
    sizes = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", elf)
    passed = ["0x8" if "*" in kind else "0x4" for kind in kernel.parameters.values() if kind]
    product = "I" if kernel.parameters.get("weight") == "*int8" else "H"
    found = {
        "spills": "STACK:0 " not in inspect_cubin(image, "-res-usage"),
        "parameters": [size for _, size in sorted(sizes, key=lambda each: int(each[0], 16))]
        != passed + ["0x8"] * SCRATCH_PARAMETERS,
        "tensor cores": kernel.function not in NO_PRODUCT
        and not any(re.fullmatch(rf"(UTC)?{product}G?MMA", name) for name in counts),
        "the wait": bool(counts["ACQBULK"]) != (cubin.sm >= 90),
        # Triton 3.9 once took FP16 pairs and INT8 fours apart, which doubled these two.
        "shuffles": kernel.function in ("mix", "convolve") and counts["PRMT"] > counts.total() / 6,
    }
    return [(name, cubin.sm, kernel.function, kernel.constants) for name in found if found[name]]


def test_the_demo_models_kernels():
    cases = [case for case in all_cases() if case.title in SHIPPED]
    assert len(cases) == len(SHIPPED)
    assert not [fault for each in compiled(cases, (87, 90), 1) for fault in faults(*each)]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("kind", [*plugins.ops(is_fused=True), "Standard"])
def test_every_kernel_on_every_target(kind, batch):
    reference = standard if kind == "Standard" else plugins.op_of(kind).part("reference")
    cubins = compiled(reference.cases(), ARCHITECTURES, batch)
    assert not [fault for each in cubins for fault in faults(*each)]


def test_orins_instructions_can_be_assembled_for_an_h100():
    cases = [case for case in all_cases() if case.title == SHIPPED[-1]]
    for _, _, image in compiled(cases, [87], 1, assembled_for=90):
        assert "sm_90" in inspect_cubin(image, "-sass") and not instructions(image)["ACQBULK"]


def test_thor_gets_int8_on_its_new_tensor_cores_beside_the_old():
    found = {
        (kernel.compiled_as, name)
        for kernel, _, image in compiled(
            [standard.convolution((64, 9, 9), 64, 3, 1, (True,) * 2)], [110], 1
        )
        for name in instructions(image)
        if name.endswith("MMA") and "sm_110" in inspect_cubin(image, "-sass")
    }
    assert found == {(None, "IMMA"), (100, "UTCIMMA")}


def test_a_gpus_cubin_does_not_depend_on_the_other_targets():
    plans = Plans([87], 1)
    plan_alone(plans, standard.convolution((64, 9, 9), 64, 3, 1, (True,) * 3).node)
    kernel = next(iter(plans.kernels.values()))
    together = dict(compile_kernels([(kernel, sm) for sm in (80, 87)]))
    for sm in (80, 87):
        ((cubin, image),) = compile_kernels([(kernel, sm)])
        assert together[cubin] == image and f"sm_{sm}" in inspect_cubin(image, "-sass")


def test_a_cubin_is_used_only_where_it_runs():
    assert best_sm({80, 86, 90}, 87) is None
    assert best_sm({80, 87}, 89) == 80
    assert best_sm({80, 86, 87}, 87) == 87
    assert best_sm({87}, 86) is None
    assert best_sm({80, 90, 100}, 103) is None
    assert best_sm({80}, 75) is None
