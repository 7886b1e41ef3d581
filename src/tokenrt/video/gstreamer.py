"""GStreamer pipelines for a Jetson's camera, decoder and scaler."""

import re
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

import cv2

from tokenrt.errors import TokenrtError
from tokenrt.utils.urls import without_secrets

Resolution = tuple[int, int]  # width, height

SCALER = "nvvidconv interpolation-method=4"  # its Smart filter; the default is nearest neighbour
CSI_DEFAULTS = {"width": 1280, "height": 720, "rate": 30, "flip": 0}


def has_gstreamer() -> bool:
    return bool(re.search(r"GStreamer:\s+YES", cv2.getBuildInformation()))


def require_gstreamer(what: str) -> None:
    if not has_gstreamer():
        raise TokenrtError(
            f"{what} needs an OpenCV with GStreamer, and pip's has none. Run `pip uninstall "
            "opencv-python`, and use the system's python3-opencv in a --system-site-packages venv."
        )


def csi_pipeline(address: str, resolution: Resolution | None) -> str:
    """From `csi://0?width=1920&height=1080&rate=30&flip=2`. Only integers reach the pipeline."""
    parts = urlsplit(address)
    given = {"sensor": parts.netloc or "0", **dict(parse_qsl(parts.query, keep_blank_values=True))}
    for name, text in given.items():
        known = name in (*CSI_DEFAULTS, "sensor") and re.fullmatch(r"[0-9]{1,5}", text)
        if not known or (name == "flip" and int(text) > 7) or parts.path.strip("/"):
            raise TokenrtError(
                f"Cannot read {without_secrets(address)}. Write "
                "csi://0?width=1280&height=720&rate=30&flip=0, with flip from 0 to 7."
            )
    mode = CSI_DEFAULTS | {name: int(text) for name, text in given.items()}
    size = (mode["width"], mode["height"])
    turned = size[::-1] if mode["flip"] % 2 else size  # the odd methods swap the axes
    return (
        f"nvarguscamerasrc sensor-id={mode['sensor']} ! video/x-raw(memory:NVMM),format=NV12,"
        f"width={size[0]},height={size[1]},framerate={mode['rate']}/1 ! "
        f"{SCALER} flip-method={mode['flip']} ! {_to_opencv(resolution or turned, live=True)}"
    )


def decoder_pipeline(uri: str, resolution: Resolution | None, live: bool) -> str:
    """On a Jetson decodebin picks nvv4l2decoder. Escaping keeps the address one word."""
    address = quote(uri, safe=":/?&=@%[];,+$")
    if uri.startswith("rtsp"):  # its default buffer is two seconds
        source = (
            f'rtspsrc location="{address}" latency=100 ! application/x-rtp,media=video ! decodebin'
        )
    else:
        source = f'uridecodebin uri="{address}"'
    return f"{source} ! {SCALER} ! {_to_opencv(resolution, live)}"


def is_live_pipeline(pipeline: str) -> bool:
    from_file = re.search(r"filesrc|file://", pipeline)
    generated = "videotestsrc" in pipeline and not re.search(r"is-live=(true|1)", pipeline, re.I)
    return not (from_file or generated)


def files_read_by(pipeline: str) -> tuple[Path, ...]:
    found = re.findall(
        r"""(?:filesrc[^!]*location=|uri="?file://)(?:"([^"]+)|([^\s"]+))""", pipeline
    )
    return tuple(Path(quoted or bare) for quoted, bare in found)


def with_sink(pipeline: str) -> str:
    """End the pipeline in our BGR sink. With the user's own, OpenCV could take NV12 for BGR."""
    sink = f"! videoconvert ! {_to_opencv(None, is_live_pipeline(pipeline))}"
    replaced, found = re.subn(r"!\s*appsink(\s+[\w-]+=\S+)*", sink, pipeline, count=1)
    return replaced if found else f"{pipeline} {sink}"


def _to_opencv(resolution: Resolution | None, live: bool) -> str:
    size = f",width={resolution[0]},height={resolution[1]}" if resolution else ""
    return (
        f"video/x-raw,format=BGRx{size} ! appsink sync=false max-buffers=2 drop={str(live).lower()}"
    )
