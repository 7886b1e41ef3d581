"""Weights files: ours, which describe themselves, and other people's checkpoints."""

import json
import math
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from tokenrt.errors import TokenrtError
from tokenrt.pipeline.catalogue import ModelSpec
from tokenrt.pipeline.imagenet import imagenet_labels
from tokenrt.pipeline.models.ceit import PATCH, resize_positions
from tokenrt.pipeline.models.checkpoints import State, read_checkpoint
from tokenrt.pipeline.models.network import Network, new_network
from tokenrt.pipeline.weights_card import FORMAT, read_card
from tokenrt.types import Size
from tokenrt.utils.files import write_whole


def head_name(spec: ModelSpec) -> str:
    return "fc" if spec.family == "resnet" else "head"


def load_network(spec: ModelSpec, path: Path, size: Size | None = None) -> Network:
    """The class count and, unless `size` is given, the input size follow from the file."""
    card = read_card(path)
    state, training_options = read_checkpoint(path, f"{head_name(spec)}.weight")
    head = state.get(f"{head_name(spec)}.weight", torch.zeros(1))
    labels = card.get("labels") or [f"class {index}" for index in range(len(head))]
    if training_options.get("data_set") == "IMNET" and len(head) == 1000:  # CeiT's own script
        labels = imagenet_labels() or labels
    trained_size = spec.default_size
    if "size" in card:
        trained_size = (card["size"][0], card["size"][1])
    elif spec.family == "ceit" and "pos_embed" in state:
        trained_size = (PATCH * math.isqrt(state["pos_embed"].shape[1] - 1),) * 2
    network = new_network(spec, labels, trained_size)
    _check_fit(state, stored_tensors(network), f"{path} does not hold {spec.name} weights")
    if size and size != trained_size:
        network = new_network(spec, labels, size)
        if spec.family == "ceit":
            state["pos_embed"] = resize_positions(state["pos_embed"], trained_size, size)
    network.module.load_state_dict(state, strict=False)  # only the batch counters are absent
    return replace(network, ranges=card.get("ranges"), notice=card.get("notice", ""))


def stored_tensors(network: Network) -> State:
    state = network.module.state_dict()
    return {name: state[name] for name in state if not name.endswith("num_batches_tracked")}


def save_network(network: Network, path: Path) -> None:
    # Vectors stay FP32: they are small, and a variance can leave FP16's range.
    state = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in stored_tensors(network).items()
    }
    card = {
        "format": FORMAT,
        "model": network.spec.name,
        "labels": network.labels,
        "size": network.size,
        "ranges": network.ranges,
        "notice": network.notice,
    }
    write_whole(path, safetensors.torch.save(state, {"tokenrt": json.dumps(card)}))


def _check_fit(state: State, expected: State, problem: str) -> None:
    if missing := [name for name in expected if name not in state]:
        raise TokenrtError(f"{problem}: {len(missing)} tensors are missing, first {missing[0]}.")
    if extra := [name for name in state if name not in expected]:
        raise TokenrtError(f"{problem}: it has {len(extra)} other tensors, first {extra[0]}.")
    for name, tensor in expected.items():
        if state[name].shape != tensor.shape:
            raise TokenrtError(
                f"{problem}: {name} is {list(state[name].shape)}, not {list(tensor.shape)}."
            )
