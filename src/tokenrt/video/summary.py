"""What became of one source's frames."""

from collections import defaultdict
from dataclasses import dataclass, field

from tokenrt.utils.timing import Latencies

STAGES = ("capture", "preprocess", "inference", "draw", "write", "capture to output")


@dataclass
class Summary:
    frames: int = 0
    drops: int = 0
    damaged: int = 0  # frames of a file that could not be read, or only in part
    seconds: float = 0.0
    stages: dict[str, Latencies] = field(default_factory=lambda: defaultdict(Latencies))
    source: str = ""
    failure: BaseException | None = None  # what ended this source, or one of its outputs
    unwritten: dict[str, int] = field(default_factory=dict)  # frames, by the output that lost them

    @property
    def rate(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0

    def describe(self) -> str:
        counts = [f"{self.frames} frames", f"{self.drops} dropped"]
        if self.damaged:
            counts.append(f"{self.damaged} damaged")
        counts += [f"{count} not written to {name}" for name, count in self.unwritten.items()]
        lines = [", ".join([*counts, f"{self.rate:.1f} frames/s"])]
        for name in filter(self.stages.__contains__, STAGES):
            p50, p99 = map(self.stages[name].percentile_ms, (50, 99))
            lines.append(f"  {name:<18} p50 {p50:7.1f} ms   p99 {p99:7.1f} ms")
        return "\n".join(lines)
