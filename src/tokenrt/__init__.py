"""CeiT and Visual Transformers on TensorRT: `tokenrt.load(bundle).predict(frame)`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokenrt.errors import TokenrtError

if TYPE_CHECKING:
    from pathlib import Path

    from tokenrt.model import Model

__all__ = ["TokenrtError", "load"]


def load(bundle: str | Path, backend: str = "auto") -> Model:
    """Open a bundle on the best backend, building and checking its engine the first time."""
    from tokenrt.backends import open_backend
    from tokenrt.bundle import open_bundle
    from tokenrt.model import Model
    from tokenrt.staging.choice import open_uploader

    opened = open_bundle(bundle)
    running = open_backend(opened, backend)
    return Model(opened.manifest, running, open_uploader(opened, running))
