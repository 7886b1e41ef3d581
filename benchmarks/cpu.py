"""`predict` on the CPU, beside ONNX Runtime on the plain FP32 export."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np

import tokenrt
from tokenrt.benchmarks.peers import (
    default_network,
    our_bundle,
    plain_session,
    usual_input,
    usual_mask,
)
from tokenrt.bundle.probe import probe_images
from tokenrt.model import Model
from tokenrt.pipeline.models.network import Network
from tokenrt.pipeline.stages.export import plain_export
from tokenrt.utils.tables import Table
from tokenrt.utils.timing import measure

FRAME_SIZES = ((360, 480), (1080, 1920), (3000, 4000))


def tables() -> Iterator[Table]:
    rows = []
    for name in ("ceit_t", "vt_r18", "vt_fpn_r18"):
        network = default_network(name)
        session = plain_session(plain_export(network).SerializeToString())
        models = [
            tokenrt.load(our_bundle(name, each, plugins="off").folder, "cpu")
            for each in ("fp32", "int8")
        ]
        for size in FRAME_SIZES:
            frame = cv2.resize(probe_images((512, 512))[-1], size[::-1])
            runs = [
                partial(_usual, session, network, frame),
                *(partial(_ours, each, frame) for each in models),
            ]
            plain, fp32, int8 = (each.percentile_ms(50) for each in measure(*runs, seconds=3))
            row = {"model": name, "frame": f"{size[1]}x{size[0]}", "plain ms": plain}
            rows.append(row | {"fp32 ms": fp32, "int8 ms": int8, "int8 speed-up": plain / int8})
    method = "A frame in, a label or a full-size mask out. Medians of 3 s each, taken in turns."
    yield Table("`predict` on the CPU", method, rows)


def _usual(session: Any, network: Network, frame: np.ndarray) -> object:
    feed = {"normalised": usual_input(frame, network.spec.task, network.size)}
    (logits,) = session.run(None, feed)
    if logits.ndim == 2:
        return logits.argmax()
    return usual_mask(logits[0], network.size, frame.shape[:2])


def _ours(model: Model, frame: np.ndarray) -> object:
    result = model.predict(frame)
    return result.mask if result.is_mask else result.label
