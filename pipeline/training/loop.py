"""The training loop: AdamW on one cycle, a checkpoint each epoch, the best epoch kept."""

import copy
import io
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokenrt.console import progress, say
from tokenrt.data import metrics
from tokenrt.data.classes import VOID
from tokenrt.data.datasets import Dataset
from tokenrt.errors import TokenrtError
from tokenrt.files import write_whole
from tokenrt.pipeline.models.network import Network, normalise
from tokenrt.pipeline.training.augment import classification_view, segmentation_view
from tokenrt.pipeline.training.device_views import DeviceViews
from tokenrt.preprocess import preprocess

SAVE_SECONDS = 20  # on a GPU an epoch may take less time than its checkpoint


@dataclass(frozen=True)
class Settings:
    """What the user changes of a recipe."""

    epochs: int | None = None
    batch: int | None = None
    rate: float | None = None  # of the new layers; the pretrained ones keep their share of it
    mirror: bool = True


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch: int
    pretrained_rate: float
    new_rate: float
    pretrained: tuple[str, ...]  # prefixes of parameter names
    frozen: tuple[str, ...]
    frozen_statistics: bool
    fewest_steps: int = 150  # a small set gets more epochs
    on_device: bool = False  # whole-size views made there, and mixed precision


_STEM = ("conv1", "bn1", "layer1")
RECIPES = {
    "ceit": Recipe(
        3, 16, 1e-4, 1e-3, ("cls", "pos", "blocks", "norm", "lca", "i2t"), ("i2t.b",), True
    ),
    "vt": Recipe(8, 32, 5e-4, 1e-3, ("layer",), (*_STEM, "layer2"), False),
    "vt_fpn": Recipe(40, 8, 5e-4, 2e-3, ("layer",), _STEM, False),
    "resnet": Recipe(5, 32, 2e-4, 2e-3, ("layer",), _STEM, False),
}
GPU_RECIPES = {"vt_fpn": Recipe(40, 16, 5e-4, 2e-3, ("layer", *_STEM), (), False, 3000, True)}


class Views(torch.utils.data.Dataset[tuple[np.ndarray, np.ndarray]]):
    """One epoch's examples. Each view is seeded, so a resumed run sees what it would have."""

    def __init__(self, dataset: Dataset, network: Network, epoch: int, mirror: bool) -> None:
        self.dataset, self.size, self.epoch, self.mirror = dataset, network.size, epoch, mirror

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, truth = self.dataset.read(index)
        random = np.random.default_rng([self.epoch, index])
        if truth.ndim:
            return segmentation_view(image, truth, self.size, random, self.mirror)
        return classification_view(image, self.size, random, self.mirror), truth

    def batches(
        self, order: list[int], batch: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        workers = 4 * (device.type == "cuda")
        loader = torch.utils.data.DataLoader(self, batch, sampler=order, num_workers=workers)
        return ((normalise(images.to(device)), truth.to(device).long()) for images, truth in loader)


def choose_recipe(family: str, device: torch.device, settings: Settings) -> Recipe:
    recipe = (GPU_RECIPES if device.type == "cuda" else {}).get(family) or RECIPES[family]
    rate = settings.rate or recipe.new_rate
    pretrained = recipe.pretrained_rate * rate / recipe.new_rate
    return replace(
        recipe, batch=settings.batch or recipe.batch, pretrained_rate=pretrained, new_rate=rate
    )


def fit(
    network: Network,
    splits: tuple[Dataset, Dataset],
    settings: Settings,
    checkpoint: Path,
    run_key: str,
) -> float:
    """Train in place, from `checkpoint` if it exists. Returns the best validation score."""
    training, validation = splits
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    recipe = choose_recipe(network.spec.family, device, settings)
    batch = min(recipe.batch, len(training))
    steps = len(training) // batch
    epochs = settings.epochs or max(recipe.epochs, math.ceil(recipe.fewest_steps / steps))
    run_key += "on device" * recipe.on_device
    torch.backends.cudnn.benchmark = True
    is_mixed = recipe.on_device and (device.type == "cpu" or torch.cuda.is_bf16_supported(False))
    module = network.module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = _optimizer(module, recipe)
    rates = [group["lr"] for group in optimizer.param_groups]
    first, best_score, best = 0, -1.0, {}
    if checkpoint.exists():
        try:
            saved = torch.load(checkpoint, map_location=device, weights_only=True)
            is_ours = saved["run"] == run_key
        except Exception:  # each of torch's readers fails in its own way
            is_ours = False
        if not is_ours:
            raise TokenrtError(
                f"{checkpoint} is from a run with other data or options. "
                "Repeat those, or delete it to start again."
            )
        module.load_state_dict(saved["module"])
        optimizer.load_state_dict(saved["optimizer"])
        first, best_score, best = saved["epoch"], saved["best_score"], saved["best"]
        say(f"Resuming after epoch {first}.")
    say(f"Training on the {device.type}: {len(training)} images, {len(validation)} to choose on.")
    on_device = recipe.on_device and DeviceViews(training, network.size, device, settings.mirror)
    saved_at = time.monotonic()
    for epoch in range(first, epochs):
        _training_mode(module, recipe)
        order = np.random.default_rng(epoch).permutation(len(training))[: steps * batch].tolist()
        if on_device:
            loader = on_device.batches(order, batch, epoch)
        else:
            loader = Views(training, network, epoch, settings.mirror).batches(order, batch, device)
        total = 0.0
        for step, (images, truth) in enumerate(progress(loader, f"epoch {epoch + 1}", steps)):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * _one_cycle((epoch * steps + step + 0.5) / (epochs * steps))
            with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
                logits = module(images)
            loss = _loss(logits.float(), truth)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 2.0)
            optimizer.step()
            total += loss.item()
        if not math.isfinite(total):
            raise TokenrtError(
                f"The loss is not finite in epoch {epoch + 1}. Check WEIGHTS and LR."
            )
        line = f"epoch {epoch + 1}/{epochs}: loss {total / steps:.3f}"
        if (epochs - 1 - epoch) % max(1, epochs // 8) == 0:
            score = _validate(network, validation, device)
            line += f", validation {score:.2f}"
            if score >= best_score:
                best_score, best = score, copy.deepcopy(module.state_dict())
        say(line)
        if device.type == "cuda" and time.monotonic() < saved_at + SAVE_SECONDS:
            continue
        saved_at = time.monotonic()
        state = {"module": module.state_dict(), "optimizer": optimizer.state_dict()}
        place = {"run": run_key, "epoch": epoch + 1, "best_score": best_score, "best": best}
        torch.save(state | place, saving := io.BytesIO())  # its own writer hides a full disk
        write_whole(checkpoint, saving.getvalue())
    module.load_state_dict(best)
    module.cpu().eval()
    return best_score


def _optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not name.startswith(recipe.frozen))
        rate = recipe.pretrained_rate if name.startswith(recipe.pretrained) else recipe.new_rate
        groups.setdefault((rate, 0.05 * (parameter.ndim > 1)), []).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": group, "lr": lr, "weight_decay": decay}
            for (lr, decay), group in groups.items()
        ],
        fused=True,
    )


def _training_mode(module: nn.Module, recipe: Recipe) -> None:
    module.train()
    for name, part in module.named_modules():
        if isinstance(part, nn.BatchNorm2d):
            part.train(not (recipe.frozen_statistics or name.startswith(recipe.frozen)))


def _one_cycle(done: float) -> float:
    return min(done / 0.08, 1) * (1 + math.cos(math.pi * done)) / 2


def _loss(logits: Tensor, truth: Tensor) -> Tensor:
    if truth.ndim == 1:
        return F.cross_entropy(logits, truth, label_smoothing=0.1)
    # Cross-entropy, plus a soft IoU that counts small classes as much as large ones.
    logits = F.interpolate(logits, truth.shape[1:], mode="bilinear").permute(0, 2, 3, 1)
    labelled = truth != VOID
    log_chance, truth = logits[labelled].log_softmax(1), truth[labelled]
    log_right = log_chance.gather(1, truth[:, None])[:, 0]
    true = torch.bincount(truth, minlength=logits.shape[-1])
    right = logits.new_zeros(len(true)).index_add(0, truth, log_right.exp())
    iou = right / (true + log_chance.exp().sum(0) - right + 1)
    present = true > 0
    return -log_right.sum() / max(len(truth), 1) + (
        (1 - iou) * present
    ).sum() / present.sum().clamp(min=1)


@torch.no_grad()
def _validate(network: Network, dataset: Dataset, device: torch.device) -> float:
    network.module.eval()
    counts = []
    for index in range(len(dataset)):
        image, truth = dataset.read(index)
        pixels = torch.tensor(preprocess(image, network.spec.fit, network.size), device=device)
        logits = network.module(normalise(pixels[None]))
        if truth.ndim:
            logits = F.interpolate(logits, network.size, mode="bilinear")
        answer = logits.argmax(1)[0].cpu().numpy()
        counts.append(metrics.count(answer, truth, len(network.labels)))
    return metrics.score(np.stack(counts))
