"""Reading the user's ONNX file."""

from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from tokenrt.errors import TokenrtError
from tokenrt.utils.files import digest, file_digest


def load_onnx(path: Path, with_data: bool = True) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=with_data)
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise TokenrtError(f"Cannot read {path} as ONNX: {error}") from error
    if not model.graph.node:
        raise TokenrtError(f"{path} holds no ONNX graph.")
    return model


def read_summary(path: Path) -> tuple[str, dict[str, str]]:
    """A hash of the file with its external data, and its metadata."""
    model = load_onnx(path, with_data=False)
    names = {
        each.value
        for tensor in model.graph.initializer
        for each in tensor.external_data
        if each.key == "location"
    }
    files = (path, *(path.parent / name for name in sorted(names)))
    metadata = {each.key: each.value for each in model.metadata_props}
    return digest([file_digest(file) for file in files]), metadata
