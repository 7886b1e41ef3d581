"""The GPUs that kernels are compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenrt.errors import TokenrtError


@dataclass(frozen=True)
class Architecture:
    gpus: tuple[str, ...]
    shared_bytes: int  # the most that one block may ask for
    threads: int  # resident on one multiprocessor
    multiprocessors: tuple[int, int]  # of its smallest and largest GPUs, which tactics must suit


ARCHITECTURES = {
    80: Architecture(("a100", "a30"), 163 * 1024, 2048, (56, 108)),
    86: Architecture(("a10", "a40", "rtx30"), 99 * 1024, 1536, (28, 84)),
    87: Architecture(("orin",), 163 * 1024, 1536, (4, 16)),
    89: Architecture(("l4", "l40", "rtx40"), 99 * 1024, 1536, (24, 142)),
    90: Architecture(("h100", "h200"), 227 * 1024, 2048, (114, 132)),
    100: Architecture(("b200",), 227 * 1024, 2048, (148, 148)),
    110: Architecture(("thor",), 227 * 1024, 1536, (12, 20)),
    120: Architecture(("rtx50",), 99 * 1024, 1536, (30, 188)),
}
ORIN, B200, THOR = 87, 100, 110
DEFAULT_SMS = (80, 86, 87, 89, 90, 100, 110)


def names_rtx(names: Sequence[str] | None) -> bool:
    return any("rtx" in name for name in names or ())


def parse_targets(names: Sequence[str] | None) -> list[int]:
    """Names such as `orin` or `sm87`, as SM numbers."""
    if not names:
        return list(DEFAULT_SMS)
    known = {name: sm for sm, each in ARCHITECTURES.items() for name in (*each.gpus, f"sm{sm}")}
    if unknown := [name for name in names if name not in known]:
        raise TokenrtError(f"There is no TARGET {unknown[0]!r}. Choose from {', '.join(known)}.")
    return sorted({known[name] for name in names})
