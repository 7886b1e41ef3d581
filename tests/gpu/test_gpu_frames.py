"""Frames on the GPU: the kernels against the CPU, and their way through one graph."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tokenrt
from tests.support.networks import photos
from tests.support.tampering import idle, tamper
from tokenrt.backends import frames as staging
from tokenrt.benchmarks.video import moving_scene
from tokenrt.cuda.frames.rehearsal import Rehearsal
from tokenrt.model import Model
from tokenrt.paint import Paint
from tokenrt.preprocess import USUAL_FITS, Fit
from tokenrt.video import run

on_orin = pytest.mark.quick_on("orin-nano")
PAINT = Paint.of(["background", "road", "car", "sky", "tree"], opacity=0.3)
sides = st.integers(1, 700)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def answer(model, frames, **options):
    """Each frame's result, and its picture from the GPU."""
    staged = list(map(model.stage, frames))
    results = model.answer(staged, [each.shape[:2] for each in frames], paint=PAINT, **options)
    return [(r, getattr(each, "picture", None)) for r, each in zip(results, staged, strict=True)]


def levels_apart(one, other):
    return np.abs(one.astype(int) - other).max()


@pytest.fixture(scope="module")
def shared_model(tuned):
    with tokenrt.load(tuned("segmenter", batch=2), "cuda") as model:
        yield model


@pytest.fixture
def model(tuned):
    with tokenrt.load(tuned("segmenter", batch=2), "cuda") as opened:
        yield opened


@pytest.mark.parametrize("how", [*USUAL_FITS.values(), Fit("stretch", 0.9, "bilinear")], ids=str)
@given(
    shape=st.tuples(sides, sides, st.sampled_from([3, 4])),
    size=st.sampled_from([(32, 48), (17, 131)]),
)
@example(shape=(1, 1, 3), size=(32, 48))
@example(shape=(32, 48, 4), size=(32, 48))
@example(shape=(120, 60, 3), size=(32, 48))  # which Pillow 13 would resize down first
@example(shape=(2, 3000, 3), size=(32, 48))
def test_resize_and_tint_are_within_two_grey_levels_of_the_cpus(shared_model, how, shape, size):
    tints = how == USUAL_FITS["stretch"]
    task = "segmentation" if tints else "classification"
    manifest = replace(shared_model.manifest, task=task, own_fit=how, size=size)
    backend, operations = shared_model.backend, shared_model.gpu_frames._operations
    with backend.in_use():
        rehearsal = Rehearsal(operations, manifest, shape, backend.stream)
        assert rehearsal.max_difference(tints, is_mapped=bool(shape[0] % 2)) <= 2


@pytest.mark.parametrize("shape", [(59, 128, 3), (77, 101, 4)])
def test_a_frame_that_needs_no_halving_gives_the_cpus_own_logits(shared_model, shape):
    frame = noise(*shape)
    ours = shared_model.predict(frame, confidence=True).scores
    cpus = shared_model.backend.run(shared_model.prepare(frame)[None])["logits"][0]
    assert (ours == cpus).mean() > 0.9  # OpenCV's instruction sets differ on a few pixels


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1080, 1920, 4), (2160, 3840, 3), (3001, 4001, 3)])
def test_so_they_are_on_large_frames(shared_model, shape):
    assert shared_model.gpu_frames.max_difference(shape) <= 2


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_batch_of_any_frames_is_one_launch_and_one_wait(model, driver_calls, is_mapped):
    small, large = photos(2, (30, 50)), photos(2, (111, 152))
    batches = [small, large, [large[1], np.dstack([small[0], small[0][..., 0]])[::-1]], small[::-1]]
    model.stage(small[0])
    model.gpu_frames.is_mapped[True] = is_mapped
    held = [answer(model, batch) for batch in batches]  # so that later ones lie elsewhere
    for batch, earlier in zip(batches, held, strict=True):
        driver_calls.clear()
        answers = answer(model, batch)
        assert driver_calls == {"cuGraphLaunch": 1, "cuStreamSynchronize": 1}
        on_cpu = Model(model.manifest, model.backend).predict_batch(batch)
        for frame, (result, picture), expected in zip(batch, answers, on_cpu, strict=True):
            assert (result.mask == expected.mask).mean() > 0.98
            assert levels_apart(picture, PAINT.tinted(frame, result.output)) <= 1
        assert all(np.array_equal(a[1], b[1]) for a, b in zip(answers, earlier, strict=True))


@on_orin
def test_hidden_unsure_and_repeated_classes_are_drawn_as_on_the_cpu(model):
    frame = photos(1)[0]
    least = float(np.median(model.predict(frame, confidence=True).confidence))
    ((result, picture),) = answer(model, [frame], min_confidence=least)
    assert 0.3 < result.shares[255] < 0.7 and picture.flags.c_contiguous
    assert levels_apart(picture, PAINT.tinted(frame, result.output)) <= 1
    assert np.array_equal(picture[result.mask == 255], frame[result.mask == 255])
    alike = Model(replace(model.manifest, labels=list("abbbb")), model.backend, model.gpu_frames)
    ((result, picture),) = answer(alike, [frame])
    assert result.mask.max() == 1 < model.predict(frame).mask.max()
    assert levels_apart(picture, PAINT.tinted(frame, result.output)) <= 1


@on_orin
def test_a_grey_frame_shares_a_batch(model):
    frames = photos(2, (20, 30))
    frames[0] = frames[0][..., 0]
    on_cpu = Model(model.manifest, model.backend).predict_batch(frames)
    for _ in range(2):
        (grey, no_picture), (result, picture) = answer(model, frames)
        assert np.array_equal(grey.mask, on_cpu[0].mask) and no_picture is None
        assert (result.mask == on_cpu[1].mask).mean() > 0.98 and picture is not None


@pytest.mark.only_on("orin-nano", "thor", "h100")
@pytest.mark.parametrize("slowdown", [1, 50])
def test_a_jetson_times_mapped_and_copied_frames_and_keeps_the_faster(
    model, gpu, monkeypatch, slowdown
):
    monkeypatch.setenv("SOFTGPU_MAPPED_SLOWDOWN", str(slowdown))
    model.predict(noise(240, 320, 4))
    assert set(model.gpu_frames.is_mapped.values()) == {gpu.is_integrated and slowdown == 1}


@on_orin
def test_a_wrong_frame_kernel_leaves_frames_to_the_cpu(for_gpu, capsys):
    bundle = for_gpu("segmenter")
    bundle = tamper(bundle, {bundle.compiled.frame_kernels["tint"]}, idle)
    assert isinstance(tokenrt.load(bundle.folder, "cuda").stage(noise(9, 9, 3)), np.ndarray)
    assert "the CPU does" in capsys.readouterr().err


@on_orin
def test_past_the_limit_of_pinned_memory_the_cpu_does_the_work(tuned, monkeypatch):
    frame, pictures = noise(60, 100, 3), []
    monkeypatch.setattr(staging, "MOST_BYTES", int(3.9 * frame.nbytes))
    model = tokenrt.load(tuned("segmenter", batch=2), "cuda")
    held = [model.stage(frame) for _ in range(5)]
    assert [isinstance(each, np.ndarray) for each in held] == [False] * 3 + [True] * 2
    held.clear()
    assert not isinstance(model.stage(noise(120, 150, 3)), np.ndarray)  # the idle ones made room

    def keep(picture, frame, result):
        pictures.append((picture, Paint.of(model.labels).tinted(frame.image, result.output)))

    run(model, moving_scene((60, 100), 8), draw=keep)
    assert len(pictures) == 8 and max(levels_apart(*pair) for pair in pictures) <= 1
