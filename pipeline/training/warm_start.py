"""Where training starts: the user's weights, or ImageNet weights of a relative."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from tokenrt.pipeline import hub
from tokenrt.pipeline.models.ceit import DEPTH, CeiT, resize_positions
from tokenrt.pipeline.models.checkpoints import read_state
from tokenrt.pipeline.models.network import Network
from tokenrt.pipeline.models.weights import State, head_name, load_network, stored_tensors

CLASS_TOKEN_LEAK = 0.05  # LN2's scale: CeiT adds LN2(cls) to the class token, DeiT does not
GELU_FLOOR = 0.17  # lifts the first GELU's output above zero ...
GELU_STRETCH = 8.0  # ... and stretches it to where the second is nearly linear


def start_from_file(network: Network, path: Path) -> None:
    """Take every weight, and the head's rows for the classes that both have."""
    start = load_network(network.spec, path, network.size)
    state, fresh = stored_tensors(start), stored_tensors(network)
    for part in ("weight", "bias"):
        name = f"{head_name(network.spec)}.{part}"
        for row, label in enumerate(network.labels):
            if label in start.labels:
                fresh[name][row] = state[name][start.labels.index(label)]
        del state[name]
    network.module.load_state_dict(state, strict=False)


@torch.no_grad()
def start_from_imagenet(network: Network, images: Tensor) -> None:
    """`images` are a few normalised examples of the training set."""
    if isinstance(network.module, CeiT):
        _start_from_deit(network.module, network.size, images)
    else:
        state = read_state(hub.resnet_weights(network.spec.scale))
        del state["fc.weight"], state["fc.bias"]
        network.module.load_state_dict(state, strict=False)


def _start_from_deit(model: CeiT, size: tuple[int, int], images: Tensor) -> None:
    deit = read_state(hub.deit_weights(model.cls_token.shape[-1]))
    resnet = read_state(hub.resnet_weights(18))
    state = {name: deit[name] for name in deit if not name.startswith("head.")}
    state["pos_embed"] = resize_positions(deit["pos_embed"], (224, 224), size)
    state["i2t.backbone.conv.weight"] = resnet["conv1.weight"]
    for part in ("weight", "bias", "running_mean", "running_var"):
        state[f"i2t.backbone.bn.{part}"] = resnet[f"bn1.{part}"]
    for block in range(DEPTH):
        state |= _mlp_as_leff(deit, f"blocks.{block}.")
    model.load_state_dict(state, strict=False)
    for silent in (model.lca.attn.proj, model.lca.feedforward[-1], model.head):
        for parameter in silent.parameters():
            parameter.zero_()
    _fit_patch_embedding(model, deit, images)


def _mlp_as_leff(deit: State, block: str) -> State:
    """LeFF weights that approximate a DeiT block's MLP, with an identity depthwise convolution."""
    fc1, fc2 = deit[f"{block}mlp.fc1.weight"], deit[f"{block}mlp.fc2.weight"]
    gain, shift = deit[f"{block}norm2.weight"], deit[f"{block}norm2.bias"]
    hidden = torch.ones(len(fc1))
    leff = {
        "norm2.weight": torch.full_like(gain, CLASS_TOKEN_LEAK),
        "norm2.bias": torch.zeros_like(shift),
        "leff.conv1.weight": (fc1 * gain)[..., None, None],
        "leff.conv1.bias": 0 * hidden,
        "leff.bn1.running_var": hidden * CLASS_TOKEN_LEAK**2,
        "leff.bn1.bias": deit[f"{block}mlp.fc1.bias"] + fc1 @ shift,
        "leff.conv2.weight": F.pad(hidden.view(-1, 1, 1, 1), (1, 1, 1, 1)),
        "leff.conv2.bias": hidden * GELU_FLOOR,
        "leff.bn2.weight": hidden * GELU_STRETCH,
        "leff.conv3.weight": fc2[..., None, None],
        "leff.conv3.bias": -GELU_FLOOR * GELU_STRETCH * fc2.sum(1),
        "leff.bn3.running_var": torch.full_like(gain, GELU_STRETCH**2),
        "leff.bn3.bias": deit[f"{block}mlp.fc2.bias"],
    }
    return {block + name: tensor for name, tensor in leff.items()}


def _fit_patch_embedding(model: CeiT, deit: State, images: Tensor) -> None:
    """Ridge regression from the stem's 4x4 patches to DeiT's embedding of the same pixels."""
    deit_weight, deit_bias = deit["patch_embed.proj.weight"], deit["patch_embed.proj.bias"]
    patches, targets = [], []
    for batch in images.split(16):
        patches.append(F.unfold(model.i2t.backbone(batch), 4, stride=4))
        targets.append(F.conv2d(batch, deit_weight, deit_bias, 16).flatten(2))
    x, y = (torch.cat(part).transpose(1, 2).flatten(0, 1).double() for part in (patches, targets))
    centred = x - x.mean(0)
    gram = centred.T @ centred
    gram += 1e-3 * gram.diag().mean() * torch.eye(len(gram))
    weight = torch.linalg.solve(gram, centred.T @ y)
    model.i2t.proj.weight.copy_(weight.T.reshape(model.i2t.proj.weight.shape))
    model.i2t.proj.get_parameter("bias").copy_(y.mean(0) - x.mean(0) @ weight)
