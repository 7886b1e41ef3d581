"""CeiT and Visual Transformers on TensorRT: `tokenrt.load(bundle).predict(frame)`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tokenrt.errors import TokenrtError
from tokenrt.version import __version__

if TYPE_CHECKING:
    from pathlib import Path

    from tokenrt.model import Model
    from tokenrt.result import Result

__all__ = ["Model", "Result", "TokenrtError", "__version__", "build", "load"]


def __getattr__(name: str) -> type:
    """These two import NumPy and OpenCV, which `tokenrt --help` should not wait for."""
    if name not in ("Model", "Result"):
        raise AttributeError(f"module 'tokenrt' has no attribute {name!r}")
    from tokenrt.model import Model
    from tokenrt.result import Result

    return Model if name == "Model" else Result


def build(
    model: str | None = None,
    precision: str | None = None,
    *,
    out: str | Path | None = None,
    data: str | Path | None = None,
    max_drop: float | None = None,
    backend: str = "auto",
    **options: Any,
) -> Path:
    """`make engine`: make a bundle, build its engine if there is a GPU, and return its folder.

    `options` are the command's, in lower case: weights, onnx, calib, size, batch, target, plugins,
    policy, labels, task, mean, std, resize, crop and onnx_output.
    """
    from tokenrt.options import BuildOptions, as_path
    from tokenrt.utils.extras import require_host

    given = BuildOptions.from_keywords(model=model, precision=precision, **options)
    require_host("tokenrt.build")
    from tokenrt.pipeline.build import make_engine

    paths = as_path("out", out), as_path("data", data)
    try:
        bundle, _ = make_engine(given, *paths, max_drop, backend)
    except OSError as error:
        raise TokenrtError(str(error)) from error
    return bundle.folder


def load(bundle: str | Path, backend: str = "auto") -> Model:
    """Open a bundle on the best backend, building and checking its engine the first time.

    Use the model in a `with` block, or call its `close`, to free the GPU's memory at once.
    """
    from tokenrt.backends.frames import open_frames
    from tokenrt.bundle import open_bundle
    from tokenrt.engine.opening import open_backend
    from tokenrt.model import Model

    opened = open_bundle(bundle)
    running = open_backend(opened, backend)
    return Model(opened.manifest, running, open_frames(opened, running))
