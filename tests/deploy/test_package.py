"""A bundle for Triton Inference Server and trtexec."""

import importlib.util
import sys
from types import SimpleNamespace as Namespace

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

import tokenrt
from tests.support.networks import SIZE, photos
from tokenrt.bundle import open_bundle
from tokenrt.deploy.package import write_repository


@pytest.mark.parametrize(("name", "batch"), [("ceit", 2), ("vt", 4)])
def test_a_model_repository_fits_the_servers_schema(tiny, cli, tmp_path, name, batch):
    cli("package", tiny(name, "int8", batch=batch).folder, "--triton=models", "--onnx=plain.onnx")
    assert "exists" in cli("package", tiny(name, "fp32").folder, "--onnx=plain.onnx", fails=True)
    folder, ours = sorted((tmp_path / "models").iterdir())
    served = text_format.Parse((ours / "config.pbtxt").read_text(), ModelConfig())
    config = text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())
    assert (config.name, config.max_batch_size) == (folder.name, batch)
    assert (served.name, served.backend, served.output) == (ours.name, "python", config.output)
    assert config.HasField("dynamic_batching") and list(config.input[0].dims) == [48, 80, 3]
    for path in (folder / "1" / "model.onnx", tmp_path / "plain.onnx"):
        outputs = onnxruntime.InferenceSession(path).run(
            None, {"images": np.zeros((batch, 48, 80, 3), np.uint8)}
        )
        assert [list(each.shape[1:]) for each in outputs] == [
            list(each.dims) for each in config.output
        ]
    assert "LayerNormalization" not in {
        n.op_type for n in onnx.load(tmp_path / "plain.onnx").graph.node
    }
    assert len((folder / "labels.txt").read_text().splitlines()) == config.output[0].dims[0]


def test_the_servers_python_model_runs_the_bundle(tiny, tmp_path, monkeypatch):
    """On a stand-in for the server's module."""
    bundle = open_bundle(tiny("vt", "int8", batch=4).folder)
    write_repository(bundle, tmp_path, "cpu")
    server = Namespace(
        get_input_tensor_by_name=lambda request, name: Namespace(as_numpy=lambda: request.images),
        Tensor=lambda name, array: (name, array),
        InferenceResponse=lambda tensors=(), error=None: error or dict(tensors),
        TritonError=str,
        Logger=Namespace(log_warn=print),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", server)
    spec = importlib.util.spec_from_file_location("model", next(tmp_path.glob("*/1/model.py")))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    images, served = np.stack(photos(3, SIZE)), module.TritonPythonModel()
    requests = [
        Namespace(images=images[:1], requested_output_names=lambda: ["mask"]),
        Namespace(images=images[1:], requested_output_names=lambda: ["logits", "mask"]),
    ]
    served.initialize({"model_instance_kind": "CPU"})
    (first, second), expected = (
        served.execute(requests),
        tokenrt.load(bundle.folder).backend.run(images),
    )
    assert list(first) == ["mask"] and first["mask"].dtype == np.int32
    np.testing.assert_array_equal(np.concatenate([first["mask"], second["mask"]]), expected["mask"])
    np.testing.assert_array_equal(second["logits"], expected["logits"][1:])
    monkeypatch.setitem(sys.modules, "tokenrt", None)
    served.initialize({"model_instance_kind": "CPU"})
    assert all("needs tokenrt" in each for each in served.execute(requests))
