"""What a weights file says of itself, read without torch."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenrt.errors import TokenrtError
from tokenrt.pipeline.catalogue import ModelSpec
from tokenrt.utils.files import file_digest

FORMAT = 1
DEMO_NOTICE = (
    "These weights are, or started from, the demo's: for non-commercial use only, as their "
    "training data is."
)


def is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors"


def read_card(path: Path) -> dict[str, Any]:
    """The model, labels, size and ranges of weights that we trained; empty for other files."""
    if not path.is_file():
        raise TokenrtError(f"There is no weights file {path}.")
    if not is_safetensors(path):
        return {}
    try:
        with safe_open(path, "numpy") as file:
            card: dict[str, Any] = json.loads((file.metadata() or {}).get("tokenrt", "{}"))
    except (SafetensorError, ValueError) as error:
        raise TokenrtError(f"Cannot read the weights {path}: {error}") from error
    if card.get("format", FORMAT) > FORMAT:
        raise TokenrtError(f"{path} was written by a newer tokenrt. Upgrade to read it.")
    return card


def notice_of(spec: ModelSpec, path: Path) -> str:
    """The limit on the use of these weights, and of all that are trained from them."""
    demo = spec.demo_weights
    is_same_size = demo and demo.stat().st_size == path.stat().st_size
    if demo and is_same_size and file_digest(demo) == file_digest(path):
        return DEMO_NOTICE
    return str(read_card(path).get("notice", ""))
