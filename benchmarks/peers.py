"""What people do without tokenrt: a plain export, stock quantisers, and NumPy around them."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from PIL import Image

from tokenrt.bundle import Bundle
from tokenrt.bundle.probe import probe_images
from tokenrt.calib.cost import Costs
from tokenrt.calib.layers import open_with_layers
from tokenrt.calib.observe import observe
from tokenrt.calib.record import Calibration, LayerChoice, Ranges, Variant
from tokenrt.errors import TokenrtError
from tokenrt.options import BuildOptions
from tokenrt.pipeline.build import make_bundle
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.models.network import Network
from tokenrt.pipeline.models.weights import load_network
from tokenrt.pipeline.request import Request, resolve
from tokenrt.pipeline.stages import flow
from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD
from tokenrt.types import Size, Task
from tokenrt.utils.files import write_whole

WORK = Path("engines", ".bench")


def our_bundle(
    model: str,
    precision: str,
    batch: int = 1,
    plugins: str = "auto",
    target: str | None = None,
    work: Path = WORK,
) -> Bundle:
    """With the demo weights, or else with random ones."""
    options = BuildOptions.from_keywords(
        model=model, precision=precision, batch=batch, plugins=plugins, target=target
    )
    folder = work / f"{model}-{precision}-{batch}-{plugins}-{target or 'all'}"
    if not MODELS[model].demo_weights:
        options = replace(options, weights="random")
        if precision == "int8":
            options = replace(options, policy=_timing_policy(resolve(options, folder)))
    return make_bundle(resolve(options, folder))


def _timing_policy(request: Request) -> Path:
    """Each layer's largest input as its range, which needs no ModelOpt. It is for timing only."""
    graph = flow.rewritten(request).result
    opened, layers = open_with_layers(graph.content)
    choices = dict.fromkeys(sorted(Costs(opened, layers).cheapest()), LayerChoice("int8"))
    ranges = {}
    for name, site in observe(opened.graph, layers, probe_images(graph.size)[:2]).items():
        amax = float(np.abs([site.lows, site.highs]).max())
        ranges[name] = Ranges(site.means[0].tolist(), [], {"none": Variant({"max": amax}, {})})
    calibration = Calibration(weights=request.source.weights.digest, choices=choices, ranges=ranges)
    write_whole(path := request.work / "timing-policy.json", calibration.encode())
    return path


def default_network(model: str) -> Network:
    source = resolve(BuildOptions(model)).source
    assert source.spec and source.path
    return load_network(source.spec, source.path)


def usual_input(frame: np.ndarray, task: Task, size: Size) -> np.ndarray:
    rgb = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    if task == "classification":
        zoom = size[0] / 0.875 / min(rgb.shape[:2])
        height, width = (round(side * zoom) for side in rgb.shape[:2])
        rgb = np.asarray(Image.fromarray(rgb).resize((width, height), Image.Resampling.BICUBIC))
        top, left = (height - size[0]) // 2, (width - size[1]) // 2
        return normalised(rgb[None, top : top + size[0], left : left + size[1]])
    return normalised(cv2.resize(rgb, size[::-1])[None])


def normalised(rgb: np.ndarray) -> np.ndarray:
    mean, std = np.array(IMAGENET_MEAN, np.float32), np.array(IMAGENET_STD, np.float32)
    return np.ascontiguousarray(((rgb.astype(np.float32) / 255 - mean) / std).transpose(0, 3, 1, 2))


def usual_mask(logits: np.ndarray, size: Size, frame_size: Size) -> np.ndarray:
    classes = cv2.resize(logits.transpose(1, 2, 0), size[::-1]).argmax(2).astype(np.uint8)
    return cv2.resize(classes, frame_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def stock_int8(tool: str, plain: Path, images: np.ndarray) -> Path:
    """Each tool gets a process of its own, since ModelOpt patches ONNX Runtime's quantiser."""
    out, data = plain.with_suffix(f".{tool}.onnx"), plain.with_suffix(".npy")
    np.save(data, normalised(images[..., ::-1]))
    done = subprocess.run(
        [sys.executable, "-m", __name__, tool, plain, data, out], capture_output=True, text=True
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:200] or f"status {done.returncode}"
        raise TokenrtError(f"{tool} failed: {cause}")
    return out


def _quantise(tool: str, plain: str, data: str, out: str) -> None:
    images = np.load(data)
    if tool == "modelopt":
        from modelopt.onnx.quantization import quantize

        quantize(plain, calibration_data=images, calibration_eps=["cpu"], output_path=out)
        return
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    feeds = ({"normalised": image[None]} for image in images)

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    quantize_static(plain, out, Reader(), per_channel=True)


def plain_session(
    model: Path | bytes, exact_products: bool = False
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Otherwise its idle threads would spin on the cores that the other side is being timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if exact_products:  # on a CPU without VNNI its integer kernels saturate, which a GPU's do not
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


if __name__ == "__main__":
    _quantise(*sys.argv[1:])
