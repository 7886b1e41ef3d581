"""Our Python model, on NVIDIA's own `tritonserver`."""

import os
import shutil
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

import tokenrt
from tests.support.networks import photos
from tests.support.video import free_port, wait_for
from tokenrt.deploy.package import write_repository

CLIENTS = 8


@pytest.fixture
def serve(environment, spawn, tmp_path):
    """Packages the bundles, and starts a server on the virtual environment `python`."""
    home = environment("triton") / "pytriton" / "tritonserver"

    def start(bundles, python):
        for bundle in bundles:
            write_repository(bundle, tmp_path / "models", "cpu")
            # This build of the server has no ONNX Runtime backend for the plain model.
            shutil.rmtree(tmp_path / "models" / bundle.folder.name)
        settings = {
            "PATH": f"{python / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        }
        port = free_port()
        server = spawn(
            home / "bin" / "tritonserver",
            *("--model-repository=models", f"--backend-directory={home / 'backends'}"),
            *("--grpc-address=127.0.0.1", f"--grpc-port={port}", "--exit-on-error=false"),
            *(
                "--allow-http=false",
                "--allow-metrics=false",
                "--exit-timeout-secs=1",
                "--log-info=false",
            ),
            env=os.environ | settings,
        )
        started.append(server)

        def connected():
            assert server.poll() is None
            client = triton.InferenceServerClient(f"127.0.0.1:{port}")
            with suppress(triton.InferenceServerException):
                return client.is_server_live() is not None and client

        return wait_for(connected)

    started = []
    yield start
    for server in started:  # a kill would leave its shared memory behind
        server.terminate()
        server.wait(30)


def ask(client, name, image, *outputs):
    given = triton.InferInput("images", [1, *image.shape], "UINT8")
    return client.infer(name, [given.set_data_from_numpy(image[None])], outputs=list(outputs))


def test_concurrent_clients_are_batched_and_get_predicts_answers(serve, tiny):
    bundles = [tiny("ceit", "int8", batch=2), tiny("vt", "int8", batch=4)]
    client, frames = serve(bundles, Path(sys.prefix)), photos(6 * CLIENTS, (90, 160))
    for bundle in bundles:
        name, model = f"{bundle.folder.name}-tokenrt", tokenrt.load(bundle.folder, "cpu")
        output = triton.InferRequestedOutput("mask" if model.is_segmenter else "logits")
        images, results = list(map(model.prepare, frames)), list(map(model.predict, frames))
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = [pool.submit(ask, client, name, image, output) for image in images]
        answers = [each.result().as_numpy(output.name())[0] for each in replies]
        np.testing.assert_allclose(answers, [each.output for each in results], atol=1e-5)
        assert len({each.tobytes() for each in answers}) > CLIENTS
        (counts,) = client.get_inference_statistics(name).model_stats
        assert counts.execution_count < counts.inference_count == len(frames)
        if not model.is_segmenter:
            top = ask(client, name, images[0], triton.InferRequestedOutput("logits", class_count=1))
            assert top.as_numpy("logits").item().decode().split(":")[2] == results[0].label


def test_a_model_that_cannot_import_tokenrt_is_not_ready_and_says_why(serve, tiny, tmp_path):
    venv.create(tmp_path / "broken", symlinks=True)
    (packages,) = tmp_path.glob("broken/lib/*/site-packages")
    (packages / "tokenrt.py").write_text("import a_missing_package")
    (packages / "numpy.pth").write_text(sysconfig.get_path("purelib"))
    client = serve([tiny("vt", "int8", batch=4)], tmp_path / "broken")
    (model,) = client.get_model_repository_index().models
    assert not client.is_model_ready(model.name) and model.state == "UNAVAILABLE"
    assert "needs tokenrt[gpu]" in model.reason and "a_missing_package" in model.reason
