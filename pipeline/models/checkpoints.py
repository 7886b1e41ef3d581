"""A network's tensors, out of a checkpoint as training scripts save them. No code in it runs."""

import argparse
import pickle
from collections import OrderedDict
from pathlib import Path, PosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tokenrt.errors import TokenrtError
from tokenrt.pipeline.weights_card import is_safetensors

State = dict[str, Tensor]

USUAL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "module")
WRAPPERS = ("module", "_orig_mod")  # DDP's and torch.compile's, at any depth
_SCALAR, _ARRAY = (each.__reduce__()[0] for each in (np.float32(0), np.zeros(0)))
# Plain data that checkpoints keep beside the tensors: options, scores and folders.
HARMLESS: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bhilBHILefd"),
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((PosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    *((PureWindowsPath, f"{module}.WindowsPath") for module in ("pathlib", "pathlib._local")),
    *(
        (OrderedDict, f"{module}.AttributeDict")
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "pytorch_lightning.utilities.parsing",
        )
    ),
]


def read_state(path: Path, landmark: str | None = None) -> State:
    return read_checkpoint(path, landmark)[0]


def read_checkpoint(path: Path, landmark: str | None) -> tuple[State, dict[str, Any]]:
    """The tensors, and the training script's options if it saved them as `args`.

    `landmark` names one of the network's tensors. Any prefix on it is stripped from all names.
    """
    content = _load(path)
    found = {
        ".".join(part for part in name.split(".") if part not in WRAPPERS): tensor
        for name, tensor in _state_dict(content, path).items()
        if not name.endswith("num_batches_tracked")
    }
    prefix = _prefix(found, landmark, path) if landmark else ""
    state = {
        name.removeprefix(prefix): tensor.float()
        for name, tensor in found.items()
        if name.startswith(prefix)
    }
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise TokenrtError(
                f"{name} in {path} holds NaN or infinity. Use an earlier checkpoint."
            )
    options = content.get("args")
    return state, vars(options) if isinstance(options, argparse.Namespace) else {}


def _load(path: Path) -> Any:
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise TokenrtError(
            f"{path} is not a checkpoint of plain tensors, and loading it could run code. "
            "Save its state_dict alone."
        ) from None
    except Exception as error:  # each of torch's readers fails in its own way
        raise TokenrtError(f"Cannot read the weights {path}: {error!r:.200}") from error


def _state_dict(content: Any, path: Path) -> State:
    def is_state(value: Any) -> bool:
        named = isinstance(value, dict) and all(isinstance(name, str) for name in value)
        return named and bool(value) and all(map(torch.is_tensor, value.values()))

    while isinstance(content, dict) and not is_state(content):
        usual = [key for key in USUAL_KEYS if isinstance(content.get(key), dict)]
        keys = usual[:1] or [key for key, value in content.items() if is_state(value)]
        if len(keys) > 1:
            raise TokenrtError(f"{path} holds state_dicts under {keys}. Save the one to use alone.")
        content = content[keys[0]] if keys else None
    if not is_state(content):
        raise TokenrtError(f"{path} holds no state_dict, by itself or under a key.")
    return dict(content)


def _prefix(state: State, landmark: str, path: Path) -> str:
    found = [name.removesuffix(landmark) for name in state if f".{name}".endswith(f".{landmark}")]
    prefixes = [each for each in ("", "model.") if each in found][:1] or found
    if len(prefixes) > 1:
        raise TokenrtError(f"{path} holds networks under {prefixes}. Save the one to use alone.")
    return prefixes[0] if prefixes else ""
