"""Streams' addresses, which may hold passwords and are never paths."""

import os
import re
from pathlib import Path

from tokenrt.errors import TokenrtError


def without_secrets(text: str) -> str:
    """A password may be before the host, in the query under any name, or a property."""
    text = re.sub(r"(://?|^(?!\s*\w+:/)(?=[^\s/]+:)).*@", r"\1***@", text, flags=re.DOTALL)
    text = re.sub(r"(?<=[\w/])\?\S*=\S*", "?***", text)
    text = re.sub(r"(://[^\s?]*)\?\S+", r"\1?***", text)
    return re.sub(r"(?i)((?:pas|pw|token|key|secret|auth)[\w-]*\s*=).*?(?= ! |$)", r"\1***", text)


def without_paths(text: str) -> str:
    """Of each URL in it, only the host. Some cameras and servers take their key in the path."""
    return re.sub(r"(\w://[^/\s]*)/\S+", r"\1/***", text)


def is_address(text: str) -> bool:
    """Whether this is a URL. `rtsp:/host` (as Path writes one) and `user:password@host` count."""
    if re.search(r"\w://|^\s*[a-zA-Z][\w+]+:/", text):
        return True
    return bool(re.match(r"[^\s/:]+:\S*@[\w\[]", text)) and not os.path.lexists(text)


def is_rtsp(text: str) -> bool:
    return bool(re.match(r"rtsps?://", text))


def refuse_address(value: str | Path, what: str) -> None:
    if is_address(text := str(value)):
        raise TokenrtError(f"{what} cannot be an address, and is {without_secrets(text)}.")


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:([\w.-]+):)?([0-9]{1,5})", text)
    if not found or int(found[2]) > 65535:
        raise TokenrtError(
            f"SERVE is {text!r}; write 8000, or 0.0.0.0:8000 to let other machines in."
        )
    return found[1] or "127.0.0.1", int(found[2])
