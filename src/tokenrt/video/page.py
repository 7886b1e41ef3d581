"""The live page, /health and /metrics. Each request has its own thread, so none slows the loop."""

import ipaddress
import json
import socket
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import inf
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import cv2

from tokenrt.errors import TokenrtError
from tokenrt.utils.urls import parse_address, without_paths
from tokenrt.video.lane import Lane
from tokenrt.video.live_model import LiveModel
from tokenrt.video.metrics import metrics_of
from tokenrt.video.overlay import legend
from tokenrt.video.style import Paints

FAREWELL_SECONDS = 0.6  # the page stays up this long, so viewers see that the run has ended


class LivePage:
    def __init__(
        self, address: str, model: LiveModel, lanes: Sequence[Lane], paints: Paints
    ) -> None:
        self.page, self.lanes = Path(__file__).with_suffix(".html").read_bytes(), lanes
        self.model, self._paints, self._run = model, paints, uuid.uuid4().hex
        self._last_asked = -inf
        try:
            self._server = _Server(parse_address(address), _Viewer)
        except OSError as error:
            raise TokenrtError(
                f"Cannot serve on {address}: {error.strerror}. Give another."
            ) from error
        self._server.live = self
        self.url = "http://{}:{}/".format(*self._server.server_address)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def state(self) -> bytes:
        self._last_asked = time.monotonic()
        facts = {"run": self._run, "model": repr(self.model.model)}
        return json.dumps({**facts, "sources": list(map(self._source, self.lanes))}).encode()

    def health(self) -> tuple[HTTPStatus, bytes]:
        problems = [without_paths(problem) for lane in self.lanes for problem in lane.problems]
        facts = {
            "healthy": not problems,
            "problems": problems,
            "bundle": self.model.model.manifest.id,
        }
        status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
        return status, json.dumps(facts).encode()

    def _source(self, lane: Lane) -> dict[str, object]:
        state = "still" if lane.source.count == 1 and lane.latest else lane.state
        facts = {"name": lane.source.name, "state": state, "shown": lane.shown, "rate": lane.rate}
        if not lane.latest:
            return facts | {"legend": []}
        frame, result, _ = lane.latest
        rows = [
            (text, colour and f"#{bytes(colour[::-1]).hex()}")
            for text, colour in legend(result, self._paints[result.bundle])
        ]
        return facts | {"legend": rows, "age": time.perf_counter() - frame.arrived}

    def close(self) -> None:
        if time.monotonic() - self._last_asked < 2:
            time.sleep(FAREWELL_SECONDS)
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    live: LivePage
    request_queue_size = 64


class _Viewer(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
        live, (path, _, query) = self.server.live, self.path.partition("?")
        lanes = {str(at): lane for at, lane in enumerate(live.lanes)}
        lane = lanes.get(parse_qs(query).get("source", ["0"])[0])
        with suppress(OSError):  # the viewer left
            if not (self._names_this_machine() or self._is_from_a_monitor(path)):
                self.send_error(403, "Open this page by the machine's address or its own name")
            elif path == "/":
                self._send("text/html; charset=utf-8", live.page)
            elif path == "/state":
                self._send("application/json", live.state())
            elif path == "/health":
                status, content = live.health()
                self._send("application/json", content, status)
            elif path == "/metrics":
                self._send(*metrics_of(live.model, live.lanes))
            elif path == "/picture" and lane and lane.latest:
                jpeg = cv2.imencode(".jpg", lane.latest[2], [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
                self._send("image/jpeg", jpeg.tobytes())
            else:
                self.send_error(404)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since a line for each request would bury the summary."""

    def _names_this_machine(self) -> bool:
        """Check the Host header, so that no other site can watch the camera by DNS rebinding."""
        with suppress(ValueError):
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            own = socket.gethostname().lower()
            return host in ("localhost", own, f"{own}.local") or bool(ipaddress.ip_address(host))
        return False

    def _is_from_a_monitor(self, path: str) -> bool:
        """A fleet's monitor knows a board by any name. These two paths show no picture."""
        is_on_the_network = not ipaddress.ip_address(
            self.server.socket.getsockname()[0]
        ).is_loopback
        return is_on_the_network and path in ("/health", "/metrics")

    def _send(self, content_type: str, content: bytes, status: int = HTTPStatus.OK) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        self.wfile.write(content)
