"""The window."""

import os
import re
import subprocess
import sys

import cv2
import numpy as np

from tokenrt.errors import TokenrtError

TITLE = "tokenrt"
ESCAPE = 27


def require_display() -> None:
    others = "Give OUT=file.mp4, or SERVE=8000 for a page that a browser shows."
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise TokenrtError(f"There is no display for a window. {others}")
    if re.search(r"GUI:\s+NONE", cv2.getBuildInformation()):
        raise TokenrtError(f"This OpenCV is headless. Install opencv-python in its place. {others}")
    # Qt aborts the process when it cannot reach the display, so another process tries first.
    trial = [sys.executable, "-c", "import cv2; cv2.namedWindow('trial')"]
    if subprocess.run(trial, capture_output=True, cwd="/").returncode:
        raise TokenrtError(f"Cannot open a window on display {os.environ.get('DISPLAY')}. {others}")


class Window:
    def __init__(self, name: str) -> None:
        self._title = f"{TITLE}: {name}".encode("ascii", "replace").decode() if name else TITLE
        self._shown = self._was_visible = False

    def show(self, picture: np.ndarray) -> None:
        if not self._shown:
            cv2.namedWindow(self._title, cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
            zoom = min(1, 1280 / picture.shape[1], 800 / picture.shape[0])
            cv2.resizeWindow(
                self._title, int(picture.shape[1] * zoom), int(picture.shape[0] * zoom)
            )
            self._shown = True
        cv2.imshow(self._title, picture)

    def is_dismissed(self) -> bool:
        """Whether q, Escape or the close button was pressed. This also lets the window redraw."""
        if not self._shown:
            return False
        if cv2.waitKey(1) & 0xFF in (ord("q"), ESCAPE):
            return True
        try:  # GTK knows no WND_PROP_VISIBLE; every backend knows this one, while the window lives
            visible = cv2.getWindowProperty(self._title, cv2.WND_PROP_AUTOSIZE) >= 0
        except cv2.error:
            visible = False
        self._was_visible |= visible
        return self._was_visible and not visible

    def close(self) -> None:
        if self._shown:
            cv2.destroyAllWindows()
