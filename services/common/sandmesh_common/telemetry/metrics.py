"""Prometheus metrics. A label's value is always one of our own names, never a user's text."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping

import prometheus_client
import structlog
from prometheus_client.core import GaugeMetricFamily, Metric

log = structlog.get_logger()

Source = Callable[[], Awaitable[Iterable[Metric]]]

# From a call that is answered from memory to a suspend that uploads gigabytes.
SECONDS_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)
# Less than Prometheus waits, so that a database that hangs does not hide every other metric.
SOURCE_SECONDS = 4.0

_sources: list[Source] = []

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(name, meaning, value)


def gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    """Makes a gauge with one sample for each value of a label."""
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextlib.contextmanager
def reading(source: Source) -> Iterator[None]:
    """Asks `source` at each scrape, for what is cheaper to look up than to keep counted."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


class _Scrape:
    """A collector of the registry's metrics, and of those just read from the sources."""

    def __init__(self, read: Iterable[Metric]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return [*prometheus_client.REGISTRY.collect(), *self._read]


async def scrape() -> bytes:
    """Renders all metrics. A source that fails is left out, and counted."""
    read: list[Metric] = []
    failures = 0
    for source in list(_sources):
        try:
            async with asyncio.timeout(SOURCE_SECONDS):
                read += await source()
        except Exception as error:
            failures += 1
            log.warning("some metrics cannot be read", why=str(error) or type(error).__name__)
    read.append(gauge("sandmesh_scrape_errors", "Groups of metrics that are missing.", failures))
    return prometheus_client.generate_latest(_Scrape(read))
