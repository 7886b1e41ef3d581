"""SIGHUP, which `systemctl reload` sends: load the bundle again while the old one keeps running."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import tokenrt
from tokenrt.bundle import PRECISION, PROBE, open_bundle
from tokenrt.bundle.probe import Probe
from tokenrt.errors import TokenrtError
from tokenrt.utils.console import say_without_stalling
from tokenrt.video import LiveModel

PARTING_SECONDS = 5  # that a stop waits for a reload, which may be building an engine


class Reloader:
    """From its creation, a SIGHUP waits to be served and no longer kills the process."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[bool] = SimpleQueue()  # a signal handler may put into this
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._needs_terminal = _has_terminal() and not is_under_nohup
        signal.signal(signal.SIGHUP, self._on_signal)

    @contextmanager
    def serving(self, live: LiveModel, folder: Path, backend: str) -> Iterator[None]:
        """`folder` is looked up anew each time, so it may be a link that is moved."""

        def serve() -> None:
            while self._next_request():
                _reload(live, folder, backend)

        thread = Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._requests.put(False)
            thread.join(PARTING_SECONDS)

    def _next_request(self) -> bool:
        """Waits for one, and merges it with any others that have come. False means stop."""
        is_reload = self._requests.get()
        while not self._requests.empty():
            is_reload &= self._requests.get()
        return is_reload

    def _on_signal(self, *_: object) -> None:
        if self._needs_terminal and not _has_terminal():  # it was closed, which means stop
            signal.raise_signal(signal.SIGTERM)
        self._requests.put(True)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _reload(live: LiveModel, folder: Path, backend: str) -> None:
    say_without_stalling(f"Loading {folder} again.")
    try:
        with ExitStack() as on_failure:
            bundle = open_bundle(folder)
            for name in bundle.manifest.files.keys() - {PRECISION}:  # that one may be edited
                bundle.read(name)
            model = on_failure.enter_context(tokenrt.load(bundle.folder, backend))
            probe = Probe.decode(bundle.read(PROBE))
            if mismatch := probe.mismatch(model.backend.run, model.manifest.batch):
                raise TokenrtError(f"It fails its probe: {mismatch}.")
            live.change_to(model)
            on_failure.pop_all()
    except Exception as error:  # whatever is wrong with the new one, the cameras go on
        live.refusals += 1
        kept = live.model.manifest.id
        say_without_stalling(f"The reload failed, and bundle {kept} keeps running. {error}")
    else:
        say_without_stalling(f"Now running bundle {model.manifest.id}: {model!r}.")
