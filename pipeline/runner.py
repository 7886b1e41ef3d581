"""Runs a stage only when what it was last run on has changed.

A stage is a plain function and its arguments. Its key is a hash of those arguments and of
tokenrt's code, so a file that the function reads must be one of its arguments.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Generic, TypeVar, get_type_hints

import msgspec

import tokenrt
from tokenrt.utils.console import stage
from tokenrt.utils.files import digest, file_digest, locked, write_whole

Output = TypeVar("Output")

PACKAGES = ("torch", "onnx", "onnx-graphsurgeon", "nvidia-modelopt", "triton")


class HashedPath:
    """A file or folder as a stage's input. The key depends on its content, not on its path."""

    def __init__(self, path: Path, hash_content: Callable[[Path], str] = file_digest) -> None:
        self.path, self._hash_content = path, hash_content

    @cached_property
    def inputs_key(self) -> str:
        return self._hash_content(self.path)


class Stage(Generic[Output]):
    """Each input is plain data, a `HashedPath`, or an earlier stage, whose result is passed."""

    def __init__(
        self,
        title: str | None,
        function: Callable[..., Output],
        *inputs: object,
        keep_in: Path | None = None,
    ) -> None:
        self._title, self._function, self._inputs, self._folder = title, function, inputs, keep_in

    @cached_property
    def key(self) -> str:
        return f"{self.inputs_key}.{code_digest()}"

    @cached_property
    def inputs_key(self) -> str:
        """A hash of the inputs, found without running anything. A bare Path input is an error."""
        inputs = msgspec.json.encode(self._inputs, enc_hook=lambda each: each.inputs_key)
        return digest(self._function.__name__, inputs)

    @cached_property
    def result(self) -> Output:
        if not self._folder:
            return self._run()
        path = self._folder / f"{self._function.__name__}.stage"
        with locked(path.with_suffix(".lock")):
            checksum, _, content = (path.read_bytes() if path.exists() else b"").partition(b"\n")
            if checksum == self._checksum(content):
                result_type = get_type_hints(self._function)["return"]
                return msgspec.msgpack.decode(content, type=result_type)
            content = msgspec.msgpack.encode(output := self._run())
            write_whole(path, self._checksum(content) + b"\n" + content)
            return output

    def _run(self) -> Output:
        inputs = [each.result if isinstance(each, Stage) else each for each in self._inputs]
        with stage(self._title) if self._title else nullcontext():
            return self._function(*inputs)

    def _checksum(self, content: bytes) -> bytes:
        """Covers the key and the content, so it detects both a stale and a damaged result."""
        return digest(self.key, content).encode()


@cache
def code_digest() -> str:
    root = Path(tokenrt.__file__).parent
    # In a checkout the host's folders are links, which `**` alone does not enter.
    files = sorted({*root.glob("*.py"), *root.glob("*/**/*.py")})
    versions = [[each.version for each in distributions(name=name)][:1] for name in PACKAGES]
    return digest(versions, *(file.read_bytes() for file in files))
