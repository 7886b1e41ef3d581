"""A bundle for Triton Inference Server and trtexec."""

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig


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
