"""What an ONNX file's exporter has written about its input and its classes."""

from pathlib import Path

from tokenrt.pipeline.stated.facts import Stated
from tokenrt.pipeline.stated.metadata import from_metadata
from tokenrt.pipeline.stated.timm_config import from_timm
from tokenrt.pipeline.stated.transformers_config import from_transformers

__all__ = ["Stated", "read_stated"]


def read_stated(onnx_file: Path, metadata: dict[str, str]) -> Stated:
    """The file's own metadata wins over the configuration files of its folder."""
    folders = [onnx_file.absolute().parent]
    if folders[0].name == "onnx":  # on the Hugging Face hub, they lie one folder up
        folders.append(folders[0].parent)
    stated = from_metadata(metadata, onnx_file)
    for folder in folders:
        stated = stated.or_else(from_timm(folder)).or_else(from_transformers(folder))
    return stated
