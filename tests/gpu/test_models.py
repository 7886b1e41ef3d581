"""BACKEND=cuda as a user meets it: answers, graphs, threads, and giving memory back."""

import gc
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import cv2
import numpy as np
import pytest

import tokenrt
from tests.support.networks import photos, write_images
from tokenrt import TokenrtError
from tokenrt.backends import replaying
from tokenrt.backends.cuda import CudaBackend
from tokenrt.benchmarks import gpu as benchmark
from tokenrt.benchmarks.video import moving_scene
from tokenrt.bundle import PROBE, open_bundle
from tokenrt.bundle.probe import Probe
from tokenrt.cuda import operations
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context
from tokenrt.report import make_report
from tokenrt.utils.files import digest
from tokenrt.video import run

on_orin = pytest.mark.quick_on("orin-nano")


def free_bytes():
    with cuda_context() as pycuda:
        return pycuda.mem_get_info()[0]


def assert_same_free_bytes(before):
    """A real driver keeps pools, and other programs share its GPU."""
    assert before - free_bytes() <= (0 if "SOFTGPU" in os.environ else 2**25)


def during_each_capture(monkeypatch, action):
    """Runs it on another thread, in the middle of the capture."""
    compute, cuda = CudaBackend._compute, driver()

    def interrupted(backend, *arguments):
        compute(backend, *arguments)
        if int(call(cuda.cuStreamIsCapturing, backend.stream)):
            with ThreadPoolExecutor(1) as other:
                other.submit(action).result()

    monkeypatch.setattr(CudaBackend, "_compute", interrupted)


@pytest.fixture
def segmenter(tuned):
    with tokenrt.load(tuned("segmenter", batch=2), "cuda") as model:
        yield model


def test_a_first_start_tunes_once_and_answers_as_the_cpu_does(for_gpu, capsys, driver_calls):
    bundle, frames = for_gpu("whole", "int8"), photos(5)
    model = tokenrt.load(bundle.folder)
    said = capsys.readouterr().err
    assert "Tuning" in said and "passed the probe" in said and "one launch plan of" in repr(model)
    on_cpu = tokenrt.load(bundle.folder, "cpu").predict_batch(frames)
    for result, expected in zip(model.predict_batch(frames), on_cpu, strict=True):
        np.testing.assert_allclose(result.logits, expected.logits, atol=0.1)
    driver_calls.clear()
    tokenrt.load(bundle.folder, "cuda")
    assert "Tuning" not in capsys.readouterr().err and not driver_calls["cuLaunchKernelEx"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["ceit_t", "vt_r18", "vt_fpn_r18"])
def test_a_demo_passes_its_probe(build, gpu, name, precision):
    bundle = build(name, precision, plugins="auto", target=f"sm{gpu.sm}")
    with tokenrt.load(bundle.folder, "cuda") as model:
        assert Probe.decode(bundle.read(PROBE)).mismatch(model.backend.run, 1) is None


def test_threads_share_a_model(segmenter):
    frames = photos(6)
    alone = [segmenter.predict(frame).mask for frame in frames]
    with ThreadPoolExecutor(3) as workers:
        together = list(workers.map(segmenter.predict, frames))
    assert all(np.array_equal(a, b.mask) for a, b in zip(alone, together, strict=True))
    assert not np.array_equal(alone[0], alone[1])


@on_orin
@pytest.mark.parametrize("other", ["the default stream", "a second model"])
def test_another_thread_works_during_a_capture(segmenter, tuned, monkeypatch, driver_calls, other):
    frame, done = photos(1)[0], []

    def use_the_default_stream():
        with cuda_context() as pycuda:
            done.append(pycuda.from_device(pycuda.to_device(np.arange(4)), 4, int).sum())

    def load_a_second_model():
        with tokenrt.load(tuned("segmenter", batch=2), "cuda") as second:
            second.backend.can_capture = False
            done.append(second.predict(frame))

    tuned("segmenter", batch=2)
    during_each_capture(
        monkeypatch, load_a_second_model if "model" in other else use_the_default_stream
    )
    first = segmenter.predict(frame).mask
    driver_calls.clear()
    assert np.array_equal(segmenter.predict(frame).mask, first)
    assert len(done) == 1 and driver_calls["cuGraphLaunch"] == 1


@on_orin
def test_a_spoilt_capture_loses_no_answer_and_is_tried_again(
    tuned, monkeypatch, capsys, driver_calls
):
    def wait_for_the_device():
        with cuda_context():
            driver().cuCtxSynchronize()

    frame, folder = photos(1)[0], tuned("segmenter", batch=2)
    expected = tokenrt.load(folder, "cuda").predict(frame).mask
    for failures, replays in ((1, 1), (replaying.MOST_FAILURES, 0)):
        model = tokenrt.load(folder, "cuda")
        with monkeypatch.context() as patches:
            during_each_capture(patches, wait_for_the_device)
            masks = [model.predict(frame).mask for _ in range(failures)]
        driver_calls.clear()
        masks += [model.predict(frame).mask for _ in range(2)]
        assert all(np.array_equal(each, expected) for each in masks)
        assert driver_calls["cuGraphLaunch"] == replays
        assert ("graphs keep failing" in capsys.readouterr().err) == (not replays)


@on_orin
def test_a_capture_that_is_spoilt_just_before_a_node_is_noted_loses_no_answer(
    segmenter, monkeypatch
):
    noting, frame = operations.last_captured_node, photos(1)[0]

    def spoiling(stream):
        driver().cuCtxSynchronize()
        return noting(stream)

    with monkeypatch.context() as patches:
        patches.setattr(operations, "last_captured_node", spoiling)
        mask = segmenter.predict(frame).mask
    assert np.array_equal(mask, segmenter.predict(frame).mask)


@on_orin
def test_a_model_that_is_collected_during_a_capture_does_not_spoil_it(
    tuned, monkeypatch, driver_calls
):
    folder, frame, compute = tuned("segmenter", batch=2), photos(1)[0], CudaBackend._compute
    model, dropped = tokenrt.load(folder, "cuda"), [tokenrt.load(folder, "cuda")]

    def dropping(backend, *arguments):
        if int(call(driver().cuStreamIsCapturing, backend.stream)):
            dropped.clear()
            gc.collect()
        compute(backend, *arguments)

    monkeypatch.setattr(CudaBackend, "_compute", dropping)
    model.predict(frame)
    assert not dropped and driver_calls["cuModuleUnload"]
    driver_calls.clear()
    model.predict(frame)
    assert driver_calls["cuGraphLaunch"] == 1


@on_orin
def test_100_loads_leave_the_memory_flat(tuned):
    folder, frame, kept = tuned("segmenter", batch=2), photos(1, (20, 30))[0], []
    gc.collect()
    before = free_bytes()
    for at in range(100):
        with tokenrt.load(folder, "cuda") as model:
            if at % 10 == 0:
                run(model, moving_scene((20, 32), 2), draw=lambda *_: None)
                assert free_bytes() < before
            kept.append((model, model.predict(frame) if at % 10 == 0 else None))
    gc.collect()  # the loop's last picture
    assert_same_free_bytes(before)
    assert kept[0][1].mask.shape == (20, 30)


@on_orin
def test_a_model_that_is_dropped_on_any_thread_frees_its_memory_too(tuned):
    folder = tuned("segmenter", batch=2)
    gc.collect()
    before, models = free_bytes(), [tokenrt.load(folder, "cuda")]
    models[0].predict_batch(photos(3))
    with ThreadPoolExecutor(1) as other:
        other.submit(models.clear).result()
    assert_same_free_bytes(before)


@on_orin
@pytest.mark.parametrize("backend", ["cuda", "cpu"])
def test_a_closed_model_says_so_and_its_pictures_stay_valid(tuned, backend):
    pictures, frame = [], photos(1)[0]
    with tokenrt.load(tuned("segmenter", batch=2), backend) as model:
        run(model, moving_scene((20, 32), 3), draw=lambda picture, *_: pictures.append(picture))
        copies = [each.copy() for each in pictures]
    model.close()
    assert np.array_equal(pictures, copies) and not np.array_equal(copies[0], copies[2])
    for given in (frame, frame[..., 0]):
        with pytest.raises(TokenrtError, match="has been closed"):
            model.predict(given)


def test_two_cameras_get_the_cpus_masks_and_overlays(tuned, cli, tmp_path):
    folder = tuned("segmenter", batch=2)
    write_images(tmp_path / "front", 3, (90, 160)), write_images(tmp_path / "rear", 2, (75, 101))
    for backend in ("cuda", "cpu"):
        sources = ("--source=front=front", "--source=rear=rear", f"--backend={backend}")
        said = cli("video", folder, *sources, f"--masks={backend}-masks", f"--out={backend}-out")
        assert ("one launch plan" in said) == (backend == "cuda") and "the CPU does" not in said
    written = [each.relative_to(tmp_path) for each in tmp_path.glob("cuda-*/**/*.*g")]
    assert len(written) == 10
    for name in written:
        ours, cpus = (
            cv2.imread(str(tmp_path / str(name).replace("cuda", b))) for b in ("cuda", "cpu")
        )
        assert (cv2.absdiff(ours, cpus).max(2) <= 8).mean() > 0.9  # the overlays are JPEGs


@on_orin
@pytest.mark.parametrize("backend", ["cuda", "auto"])
def test_a_report_on_our_kernels_takes_its_reference_from_the_cpu(tuned, tiny, tmp_path, backend):
    folders = [tiny("segmenter", "fp32").folder, tuned("segmenter", batch=2)]
    data = write_images(tmp_path / "data", 3)
    reference, ours = make_report(folders, data, tmp_path / "report", backend).rows
    assert "CPU" in reference.backend and "one launch plan" in ours.backend
    assert ours.agreement > 90


@on_orin
def test_a_bundle_with_an_earlier_releases_frame_kernels_resizes_on_the_cpu(
    tuned, tmp_path, capsys
):
    folder = shutil.copytree(tuned("segmenter", batch=2), tmp_path / "old")
    plans = (folder / "plans.json").read_bytes().replace(b'"frame_kernels"', b'"frames"')
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["plans.json"] = digest(plans)
    (folder / "plans.json").write_bytes(plans)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    model, frame = tokenrt.load(folder, "cuda"), photos(1)[0]
    assert "the CPU resizes its frames" in capsys.readouterr().err
    assert (
        model.predict(frame).mask == tokenrt.load(folder, "cpu").predict(frame).mask
    ).mean() > 0.97


@pytest.mark.only_on("orin-nano")
def test_the_driver_says_whether_there_is_a_gpu(tiny, cli, tmp_path):
    command = ("video", tiny("ceit", "fp16").folder, "--source=in", "--results=r.jsonl")
    write_images(tmp_path / "in", 1)
    assert "on the CPU" in cli(*command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda/__init__.py").write_text("raise ImportError('it is not installed')")
    assert "cuda.bindings" in (said := cli(*command, fails=True)) and "BACKEND=cpu" in said


@on_orin
def test_the_gpu_benchmark_times_a_tuned_plan(tuned, gpu):
    bundle = open_bundle(tuned("segmenter", batch=2))
    with cuda_context(), closing(Resources()) as resources:
        chain, choices = benchmark._tuned(bundle, gpu, False, stream := resources.stream())
        with closing(chain.graph(choices)) as once, closing(chain.graph(choices, 3)) as thrice:
            times = benchmark._in_turns({"once": once, "thrice": thrice}, stream)
    assert 2 < times["thrice"] / times["once"] < 3.5
