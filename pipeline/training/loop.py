"""The training loop: AdamW on one cycle, a checkpoint each epoch, the best epoch kept."""

import copy
import io
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokenrt.data import metrics
from tokenrt.data.classes import VOID
from tokenrt.data.datasets import Dataset
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.models.network import Network, normalise
from tokenrt.pipeline.training.augment import classification_view, segmentation_view
from tokenrt.pipeline.training.device_views import DeviceViews
from tokenrt.preprocess import preprocess
from tokenrt.utils.console import progress, say
from tokenrt.utils.files import write_whole

SAVE_SECONDS = 20  # on a GPU an epoch may take less time than its checkpoint


@dataclass(frozen=True)
class Settings:
    """The user's overrides of a recipe."""

    epochs: int | None = None
    batch: int | None = None
    rate: float | None = None  # the new layers' learning rate; the pretrained rate scales with it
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
    on_device: bool = False  # augment whole images on the GPU, and use mixed precision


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
        workers = 4 if device.type == "cuda" else 0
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
    trainer = _Trainer(network, training, settings)
    device, epochs = trainer.device, trainer.epochs
    # These are also the checkpoint's keys.
    run_state: dict[str, Any] = {"epoch": 0, "best_score": -1.0, "best": {}}
    run_state["run"] = f"{run_key}on device" if trainer.recipe.on_device else run_key
    if checkpoint.exists():
        saved = _read_checkpoint(checkpoint, run_state["run"], device)
        trainer.module.load_state_dict(saved.pop("module"))
        trainer.optimizer.load_state_dict(saved.pop("optimizer"))
        run_state = saved
        say(f"Resuming after epoch {run_state['epoch']}.")
    say(f"Training on the {device.type}: {len(training)} images, {len(validation)} to choose on.")
    saved_at = time.monotonic()
    for epoch in range(run_state["epoch"], epochs):
        line = f"epoch {epoch + 1}/{epochs}: loss {trainer.train_epoch(epoch):.3f}"
        if (epochs - 1 - epoch) % max(1, epochs // 8) == 0:
            score = _validate(network, validation, device)
            line += f", validation {score:.2f}"
            if score >= run_state["best_score"]:
                run_state["best_score"] = score
                run_state["best"] = copy.deepcopy(trainer.module.state_dict())
        say(line)
        run_state["epoch"] = epoch + 1
        if device.type != "cuda" or time.monotonic() >= saved_at + SAVE_SECONDS:
            saved_at = time.monotonic()
            trainer.save(checkpoint, run_state)
    trainer.module.load_state_dict(run_state["best"])
    trainer.module.cpu().eval()
    return float(run_state["best_score"])


class _Trainer:
    def __init__(self, network: Network, data: Dataset, settings: Settings) -> None:
        self._network, self._data, self._mirror = network, data, settings.mirror
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.recipe = recipe = choose_recipe(network.spec.family, self.device, settings)
        self._batch = min(recipe.batch, len(data))
        self._steps = len(data) // self._batch
        fewest_epochs = math.ceil(recipe.fewest_steps / self._steps)
        self.epochs = settings.epochs or max(recipe.epochs, fewest_epochs)
        torch.backends.cudnn.benchmark = True
        self.module = network.module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = _optimizer(self.module, recipe)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]

    def train_epoch(self, epoch: int) -> float:
        """Returns its mean loss."""
        _training_mode(self.module, self.recipe)
        has_bfloat16 = self.device.type == "cpu" or torch.cuda.is_bf16_supported(False)
        is_mixed, total = self.recipe.on_device and has_bfloat16, 0.0
        batches = progress(self._batches(epoch), f"epoch {epoch + 1}", self._steps)
        for step, (images, truth) in enumerate(batches):
            done = (epoch * self._steps + step + 0.5) / (self.epochs * self._steps)
            for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
                group["lr"] = peak * _one_cycle(done)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed):
                logits = self.module(images)
            loss = _loss(logits.float(), truth)
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.module.parameters(), 2.0)
            self.optimizer.step()
            total += loss.item()
        if not math.isfinite(total):
            raise TokenrtError(
                f"The loss is not finite in epoch {epoch + 1}. Check WEIGHTS and LR."
            )
        return total / self._steps

    def save(self, checkpoint: Path, run_state: dict[str, Any]) -> None:
        state = {"module": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state | run_state, content := io.BytesIO())  # its own writer hides a full disk
        write_whole(checkpoint, content.getvalue())

    def _batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        shuffled = np.random.default_rng(epoch).permutation(len(self._data))
        order = shuffled[: self._steps * self._batch].tolist()
        if self.recipe.on_device:
            return self._device_views.batches(order, self._batch, epoch)
        views = Views(self._data, self._network, epoch, self._mirror)
        return views.batches(order, self._batch, self.device)

    @cached_property
    def _device_views(self) -> DeviceViews:
        return DeviceViews(self._data, self._network.size, self.device, self._mirror)


def _read_checkpoint(path: Path, run_key: str, device: torch.device) -> dict[str, Any]:
    with suppress(Exception):  # each of torch's readers fails in its own way
        saved = torch.load(path, map_location=device, weights_only=True)
        if saved["run"] == run_key:
            return dict(saved)
    raise TokenrtError(
        f"{path} is from a run with other data or options. "
        "Repeat those, or delete it to start again."
    )


def _optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not name.startswith(recipe.frozen))
        rate = recipe.pretrained_rate if name.startswith(recipe.pretrained) else recipe.new_rate
        groups.setdefault((rate, 0.05 if parameter.ndim > 1 else 0), []).append(parameter)
    parameter_groups = [
        {"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()
    ]
    return torch.optim.AdamW(parameter_groups, fused=True)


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
    log_probabilities, truth = logits[labelled].log_softmax(1), truth[labelled]
    log_right = log_probabilities.gather(1, truth[:, None])[:, 0]
    true = torch.bincount(truth, minlength=logits.shape[-1])
    right = logits.new_zeros(len(true)).index_add(0, truth, log_right.exp())
    iou = right / (true + log_probabilities.exp().sum(0) - right + 1)
    present = true > 0
    cross_entropy = -log_right.sum() / max(len(truth), 1)
    return cross_entropy + ((1 - iou) * present).sum() / present.sum().clamp(min=1)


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
