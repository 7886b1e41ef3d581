"""`package --c`: the library is compiled, run on this GPU, and compared with Python."""

import json
import os
import shutil
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import tokenrt
from tests.support import c_library as c
from tests.support.networks import photos
from tests.support.video import need
from tokenrt import TokenrtError
from tokenrt.bundle import open_bundle
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.operations import Download
from tokenrt.cuda.resources import Resources
from tokenrt.cuda.streams import cuda_context, synchronise
from tokenrt.deploy import c_library
from tokenrt.deploy.c_library import write_c_library

on_orin = pytest.mark.quick_on("orin-nano")
HEIGHT, WIDTH = SIZE = 135, 201  # its rows are no whole number of words
FRAMES = photos(4, SIZE)


@pytest.fixture(scope="module")
def segmenter(tuned, tmp_path_factory):
    """A packaged segmenter with a label that repeats, and Python's results for FRAMES."""
    folder = tmp_path_factory.mktemp("segmenter")
    bundle = shutil.copytree(tuned("segmenter", batch=2), folder / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["labels"] = ["straße", "a", "b", "a", "b"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    write_c_library(open_bundle(bundle), folder / "c", SIZE)
    with tokenrt.load(bundle, "cuda") as model:
        results = list(map(model.predict, FRAMES))
    assert len({each.mask.tobytes() for each in results}) == len(FRAMES)
    return folder / "c", results


@pytest.fixture(scope="module")
def library(segmenter):
    return c.Library(segmenter[0])


def free_memory():
    with cuda_context():
        return call(driver().cuMemGetInfo)


def run_example(program, folder):
    # A real driver maps memory in the range that AddressSanitizer would keep for itself.
    settings = os.environ | {"ASAN_OPTIONS": "protect_shadow_gap=0"}
    pixels = np.stack(FRAMES).tobytes()
    return subprocess.check_output([program], input=pixels, cwd=folder, env=settings)


@pytest.mark.quick_on("orin-nano", "h100")
def test_the_example_as_c_and_as_cpp_gives_pythons_masks(segmenter, tmp_path):
    (folder, results), (headers, libcuda) = segmenter, c.cuda_files()
    flags = f"{c.WARNINGS} -fsanitize=address,undefined -fno-sanitize-recover=all"
    settings = [f"-DCMAKE_C_FLAGS={flags}", f"-DTOKENRT_CUDA_HEADERS={headers}"]
    settings += [f"-DTOKENRT_CUDA_DRIVER={libcuda}", "-DCMAKE_SKIP_RPATH=ON"]
    subprocess.run([need("cmake"), "-S", folder, "-B", tmp_path, *settings], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    as_cpp = ["g++", *flags.split(), "-xc++", folder / "example.c", "-xnone", "libtokenrt.a"]
    subprocess.run([*as_cpp, libcuda, "-o", "example++"], cwd=tmp_path, check=True)
    expected = b"".join(b"P5\n%d %d\n255\n" % (WIDTH, HEIGHT) + x.mask.tobytes() for x in results)
    for program in ("example", "example++"):
        assert run_example(tmp_path / program, folder) == expected


@on_orin
def test_a_classifier_gives_pythons_logits_for_its_crop(tuned, library, cli, tmp_path):
    bundle, frame = tuned("whole", batch=2), photos(1, (480, 642))[0]
    cli("package", bundle, "--c=made", "--resolution=642x480")
    assert "exists" in cli("package", bundle, "--c=made", "--resolution=642x480", fails=True)
    with tokenrt.load(bundle, "cuda") as python:
        expected = python.predict(frame)
    status, model = library.open(tmp_path / "made" / "model.bin")
    assert status == c.OK, library.error
    logits, given = np.empty_like(expected.logits), c.Frame(frame.ctypes.data, 642, 480, 3 * 642)
    assert library.c.tokenrt_run(model, given, logits.ctypes.data, logits.nbytes, c.HOST, None) == 0
    assert library.c.tokenrt_wait(model) == c.OK
    np.testing.assert_array_equal(logits, expected.logits)
    assert library.c.tokenrt_label(model, expected.index).decode() == expected.label
    assert library.c.tokenrt_label(model, len(logits)) is None
    library.c.tokenrt_close(model)


def segment(library, model, image, memory):
    """On a stream of its own, from rows with a gap after each, in host or device memory."""
    padded = np.full((HEIGHT, image[0].size + 13), 77, np.uint8)
    padded[:, : image[0].size] = image.reshape(HEIGHT, -1)
    small, mask = np.empty(2**16, np.uint8), np.zeros((HEIGHT, WIDTH + 3), np.uint8)
    with closing(Resources()) as held:
        stream, pixels, result = held.stream(), padded.ctypes.data, small.ctypes.data
        if memory == c.DEVICE:
            pixels, result = held.upload(padded, stream), held.device_memory(small.size)
        frame = c.Frame(pixels, WIDTH, HEIGHT, padded.shape[1], image.shape[2] - 3, memory)
        assert library.c.tokenrt_run(model, frame, result, small.size, memory, stream) == c.OK
        with cuda_context():
            if memory == c.DEVICE:
                Download(small.ctypes.data, result, small.size).enqueue(stream)
            synchronise(stream)
    library.c.tokenrt_enlarge_mask(model, small.ctypes.data, mask.ctypes.data, WIDTH + 3)
    assert not mask[:, WIDTH:].any()
    return mask[:, :WIDTH]


@on_orin
def test_threads_share_models_each_frame_is_one_graph_launch_and_nothing_leaks(segmenter, library):
    (folder, results), before = segmenter, free_memory()
    with ThreadPoolExecutor(4) as pool:
        statuses, models = zip(*pool.map(library.open, [folder / "model.bin"] * 2), strict=True)
        assert statuses == (c.OK, c.OK)
        assert library.c.tokenrt_label(models[0], 0).decode() == "straße"
        library.launches.clear()
        jobs = [
            (pool.submit(segment, library, models[at % 2], image, memory), results[at].mask)
            for at, frame in enumerate(FRAMES)
            for image in (frame, np.dstack([frame, 255 - frame[..., 0]]))
            for memory in (c.HOST, c.DEVICE)
        ]
    for job, expected in jobs:
        np.testing.assert_array_equal(job.result(), expected)
    assert library.launches == ["cuGraphLaunch"] * len(jobs)
    for model in models:
        library.c.tokenrt_close(model)
    assert free_memory() == before


@on_orin
def test_runs_on_two_streams_take_turns(segmenter, library):
    results, model = segmenter[1], library.open(segmenter[0] / "model.bin")[1]
    with closing(Resources()) as held:
        answers = held.pinned((2, *results[0].output.shape))
        for image, answer in zip(FRAMES, answers, strict=False):
            frame = c.Frame(image.ctypes.data, WIDTH, HEIGHT, 3 * WIDTH)
            library.c.tokenrt_run(model, frame, answer.ctypes.data, answer.size, 0, held.stream())
        assert library.c.tokenrt_wait(model) == c.OK
        merged = np.uint8([0, 1, 2, 1, 2])[answers]
    np.testing.assert_array_equal(merged, [each.output for each in results[:2]])
    library.c.tokenrt_close(model)


@on_orin
def test_opening_refuses_damage_another_gpu_and_wrong_answers(
    segmenter, library, gpu, tmp_path, monkeypatch
):
    folder, before = segmenter[0], free_memory()
    content, bundle = (folder / "model.bin").read_bytes(), open_bundle(folder.parent / "bundle")

    def refusal(content):
        (tmp_path / "model.bin").write_bytes(content)
        status, model = library.open(tmp_path / "model.bin")
        assert model.value is None
        return status

    def flipped(at):
        return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]

    for at in (0, 8, 16, 24, 31, 32, 300, len(content) // 2, len(content) - 1):
        assert refusal(flipped(at)) == refusal(content[:at]) == c.DAMAGED
    assert library.open(tmp_path / "none")[0] == library.open(tmp_path)[0] == c.CANNOT_READ
    assert library.open(folder / "model.bin", device=99)[0] == c.BAD_ARGUMENT

    # Other weights under a right checksum, which only the probe can tell.
    weights = bundle.read("constants.bin")[slice(*bundle.compiled.whole.constants)]
    wrong = content.replace(weights, bytes(len(weights)))[24:]
    assert refusal(content[:16] + zlib.crc32(wrong).to_bytes(8, "little") + wrong) == c.PROBE_FAILED

    encode, other = c_library.LaunchTable.encode, replace(gpu, multiprocessors=3)
    monkeypatch.setattr(c_library.LaunchTable, "encode", lambda x, _, y: encode(x, other, y))
    write_c_library(bundle, tmp_path / "other", SIZE)
    assert library.open(tmp_path / "other" / "model.bin")[0] == c.WRONG_GPU
    assert "3 multiprocessors" in library.error
    assert free_memory() == before


@on_orin
def test_bad_arguments_are_named(segmenter, library, tiny, tmp_path):
    model, result = library.open(segmenter[0] / "model.bin")[1], np.empty(2**16, np.uint8)
    pixels = FRAMES[0].ctypes.data
    for frame, room, cause in [
        (c.Frame(pixels, HEIGHT, WIDTH, 3 * WIDTH), result.size, f"packaged for {WIDTH}x{HEIGHT}"),
        (c.Frame(pixels, WIDTH, HEIGHT, 3 * WIDTH, c.BGRX), result.size, f"needs {4 * WIDTH}"),
        (c.Frame(pixels, WIDTH, HEIGHT, 3 * WIDTH, -1), result.size, "format"),
        (c.Frame(pixels, WIDTH, HEIGHT, 3 * WIDTH), 9, "has 9 bytes"),
        (None, result.size, "a frame"),
    ]:
        status = library.c.tokenrt_run(model, frame, result.ctypes.data, room, c.HOST, None)
        assert status == c.BAD_ARGUMENT and cause in library.error
    library.c.tokenrt_close(model)
    with pytest.raises(TokenrtError, match=r"cannot be a C library: .* FP32"):
        write_c_library(tiny("vt", "fp32"), tmp_path / "c", SIZE)
    assert not (tmp_path / "c").exists()
