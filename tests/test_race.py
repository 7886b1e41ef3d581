"""BACKEND=cuda, the choice of tactics, and the race between backends: on stand-ins."""

import os
import signal
import time
from functools import partial

import numpy as np
import pytest
from others import photos, write_images

import tokenrt
from tokenrt import TokenrtError, children
from tokenrt.children import ChildError, in_child
from tokenrt.pipeline.summary import summarise
from tokenrt.race.choice import build_here
from tokenrt.race.tuning import tune
from tokenrt.report import make_report


def chosen_kernels(bundle, board):
    whole = bundle.compiled.whole
    choices = tune(bundle, [whole], board.gpu.sm)[whole.plan]
    launches = bundle.compiled.plan(whole).launches(choices)
    return [(board.cuda.kernels[each.kernel], early) for each, early in launches]


@pytest.mark.parametrize(("target", "precision"), [("orin", "int8"), ("h100", "fp16")])
def test_with_no_tensorrt_the_whole_plan_runs_and_says_so(board, capsys, target, precision):
    bundle, board = board("whole", precision, target, tensorrt=False)
    model, frames = tokenrt.load(bundle.folder), photos(5)
    assert "Using BACKEND=cuda. Cannot import tensorrt" in capsys.readouterr().err
    assert "with one launch plan of" in repr(model)
    board.cuda.launched.clear()
    results = model.predict_batch(frames)
    for result, expected in zip(
        results, tokenrt.load(bundle.folder, "cpu").predict_batch(frames), strict=True
    ):
        np.testing.assert_allclose(result.logits, expected.logits, atol=0.1)
    firsts = ("lay_out_pixels", "resample", "tint")  # the first of a plan follows a copy
    for each in board.cuda.launched:
        assert each.overlaps == (target == "h100" and each.kernel.function not in firsts)
    board.cuda.launched.clear()
    tokenrt.load(bundle.folder, "cuda")
    assert not board.cuda.launched  # the choice was recorded
    with pytest.raises(TokenrtError, match="Cannot import tensorrt"):
        tokenrt.load(bundle.folder, "tensorrt")


def test_an_old_driver_gets_no_overlap(board):
    bundle, board = board("whole", target="h100")
    board.cuda.version = 12020
    assert chosen_kernels(bundle, board)
    assert not any(each.overlaps for each in board.cuda.launched)


def test_the_fastest_chain_is_chosen_and_a_wrong_or_faulting_tactic_is_not(board, capsys):
    bundle, board = board("whole", target="h100")

    def is_wide(kernel):
        return kernel.function == "project_once" and kernel.constants["COLUMNS"] == 128

    board.cuda.cost = lambda kernel, early: (
        9 - is_wide(kernel) + (kernel.function == "mix" and early)
    )
    chosen = chosen_kernels(bundle, board)
    assert sum(is_wide(kernel) for kernel, _ in chosen) >= 2
    assert {kernel.function for kernel, early in chosen if not early} == {"mix"}
    wide = {kernel.name for kernel, _ in chosen if is_wide(kernel)}
    board.cuda.idles = wide
    assert not any(is_wide(kernel) for kernel, _ in chosen_kernels(bundle, board))
    board.cuda.idles, board.cuda.faults = set(), wide
    assert not any(is_wide(kernel) for kernel, _ in chosen_kernels(bundle, board))
    assert "is left out: CUDA's cuStreamSynchronize failed" in capsys.readouterr().err
    board.cuda.faults = {kernel.name for kernel, _ in chosen if kernel.function == "mix"}
    with pytest.raises(TokenrtError, match="no tactic of mix"):
        tokenrt.load(bundle.folder, "cuda")


def test_auto_keeps_the_fastest_and_tensorrt_means_tensorrt(board):
    bundle, board = board("whole")
    board.milliseconds = lambda trial: 1.0 if trial.launches else 3.0 - len(trial.kinds)
    said = summarise(bundle, build_here(bundle, "auto"))
    assert "BACKEND=cuda: CUDA 12.6 on Orin" in said and "every layer has a kernel" in said
    assert "one launch plan" in repr(tokenrt.load(bundle.folder))
    assert "as plugins" in repr(tokenrt.load(bundle.folder, "tensorrt"))
    assert board.trt.builds == 2
    build_here(bundle, "auto", "off")
    assert "no plugins" in repr(tokenrt.load(bundle.folder))


def test_when_tensorrt_is_wrong_cuda_runs_and_only_build_tries_it_again(board, capsys):
    bundle, board = board("whole")
    board.trt.spoil = lambda kinds, outputs: outputs["logits"].fill(0)
    for _ in range(2):
        assert "one launch plan" in repr(tokenrt.load(bundle.folder))
        assert "Using BACKEND=cuda. No engine of TensorRT" in capsys.readouterr().err
    assert board.trt.builds == 2
    board.trt.spoil = lambda kinds, outputs: None
    assert "as plugins" in build_here(bundle, "auto")


def test_the_summary_names_the_layers_with_no_kernel(board):
    bundle, _ = board("ceit")
    assert "in 1 plugin node" in (said := summarise(bundle, "")) and "no kernel for stem.0" in said
    with pytest.raises(TokenrtError, match=r"no kernel for stem\.0"):
        tokenrt.load(bundle.folder, "cuda")


@pytest.mark.parametrize("backend", ["cuda", "auto"])
def test_a_report_on_our_kernels_takes_its_reference_from_the_cpu(board, tiny, tmp_path, backend):
    bundle, _ = board("whole", tensorrt=False)
    folders, data = (
        [tiny("whole", "fp32").folder, bundle.folder],
        write_images(tmp_path / "data", 3),
    )
    reference, ours = make_report(folders, data, tmp_path / "report", backend).rows
    assert (
        "CPU" in reference.backend and "one launch plan" in ours.backend and ours.agreement == 100
    )


def test_the_interpreter_serves_the_commands(tiny, cli, tmp_path):
    folder = tiny("whole", "fp16", plugins="auto", target="orin", batch=2).folder
    write_images(tmp_path / "in", 1)
    said = cli("video", folder, "--source=in", "--results=r.jsonl", "--backend=interpreter")
    assert "interpreter" in said and "label" in (tmp_path / "r.jsonl").read_text()


def test_a_child_gives_its_result_or_says_how_it_ended():
    assert in_child(partial(divmod, 7, 2)) == (3, 1)
    with pytest.raises(ChildError, match="status -9"):
        in_child(partial(signal.raise_signal, signal.SIGKILL))
    with pytest.raises(ChildError, match="No such file"):
        in_child(partial(os.stat, "/no/such/file"))
    with pytest.raises(ChildError, match="did not finish"):
        in_child(partial(time.sleep, 60), 0.5)
    marking = f"import {children.__name__} as c, os; c.mark('this'); os.abort()"
    with pytest.raises(ChildError) as caught:
        in_child(partial(exec, marking))
    assert caught.value.last_mark == "this"
