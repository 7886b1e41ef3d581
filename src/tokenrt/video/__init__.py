"""Frames in, results and pictures out: `run(model, "csi://0", Outputs(window=True))`."""

from tokenrt.video.frames import Frame, Source
from tokenrt.video.live_model import LiveModel
from tokenrt.video.loop import run
from tokenrt.video.outputs import Outputs
from tokenrt.video.sources import open_source, open_sources
from tokenrt.video.style import Style
from tokenrt.video.summary import Summary

__all__ = [
    "Frame",
    "LiveModel",
    "Outputs",
    "Source",
    "Style",
    "Summary",
    "open_source",
    "open_sources",
    "run",
]
