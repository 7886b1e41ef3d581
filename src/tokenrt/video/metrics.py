"""The loop's counts and latencies, in Prometheus's text format."""

from collections.abc import Iterator, Sequence

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tokenrt.utils.urls import without_paths
from tokenrt.version import __version__
from tokenrt.video.lane import Lane
from tokenrt.video.live_model import LiveModel

BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)


def metrics_of(live: LiveModel, lanes: Sequence[Lane]) -> tuple[str, bytes]:
    """The content type, and the content."""
    registry = CollectorRegistry()
    registry.register(_LoopCollector(live, lanes))
    return CONTENT_TYPE_LATEST, generate_latest(registry)


class _LoopCollector(Collector):
    def __init__(self, live: LiveModel, lanes: Sequence[Lane]) -> None:
        self._live, self._lanes = live, dict[str, Lane]()
        for number, lane in enumerate(lanes, 1):
            name = without_paths(lane.source.name)
            self._lanes[f"{name} ({number})" if name in self._lanes else name] = lane

    def collect(self) -> Iterator[Metric]:
        yield from self._bundle()
        yield from self._frames()
        yield self._latencies()

    def _bundle(self) -> Iterator[Metric]:
        model = self._live.model
        facts = {
            "id": model.manifest.id,
            "model": model.manifest.model,
            "precision": model.manifest.precision,
            "backend": model.backend.name,
            "version": __version__,
        }
        yield InfoMetricFamily("tokenrt_bundle", "The bundle in use.", facts)
        reloads = CounterMetricFamily("tokenrt_reloads", "Changes of bundle.", labels=["outcome"])
        reloads.add_metric(["changed"], self._live.changes)
        reloads.add_metric(["refused"], self._live.refusals)
        yield reloads

    def _frames(self) -> Iterator[Metric]:
        source = ["source"]
        frames = CounterMetricFamily("tokenrt_frames", "Frames processed.", labels=source)
        drops = CounterMetricFamily("tokenrt_dropped_frames", "Frames passed over.", labels=source)
        healthy = GaugeMetricFamily("tokenrt_healthy", "1 unless /health names it.", labels=source)
        written = CounterMetricFamily(
            "tokenrt_written_frames", "Frames that an output took.", labels=["source", "output"]
        )
        for name, lane in self._lanes.items():
            frames.add_metric([name], lane.summary.frames)
            drops.add_metric([name], lane.summary.drops)
            healthy.add_metric([name], not lane.problems)
            for outlet in lane.outlets:
                written.add_metric([name, without_paths(outlet.destination.name)], outlet.written)
        yield from (frames, drops, healthy, written)

    def _latencies(self) -> Metric:
        family = HistogramMetricFamily(
            "tokenrt_stage_seconds", "A frame's time in each stage.", labels=["source", "stage"]
        )
        bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
        for name, lane in self._lanes.items():
            for stage, latencies in list(lane.summary.stages.items()):
                counts = latencies.counts_up_to(map(float, bounds))
                buckets = list(zip(bounds, counts, strict=True))
                family.add_metric([name, stage], buckets, latencies.total_seconds)
        return family
