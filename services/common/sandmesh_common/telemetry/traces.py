"""OpenTelemetry spans for calls. This is imported only when a collector is set."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# A collector that is down must not hold up a service's exit for longer.
EXPORT_SECONDS = 3.0
BATCH_MILLISECONDS = 1000

_PROPAGATOR = TraceContextTextMapPropagator()


class Span:
    """One call's span, and the metadata that passes it on to other services."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
        self.metadata = tuple(carrier.items())

    def end(self, reason: str) -> None:
        """Ends the span. It records only the reason, since a message may quote a user's text."""
        if reason not in ("OK", "CANCELLED"):
            self._span.set_status(trace.StatusCode.ERROR, reason)
        self._span.end()


class Tracer:
    """Starts spans, and exports them over OTLP."""

    def __init__(self, service: str, endpoint: str, ratio: float) -> None:
        self._provider = TracerProvider(
            # It decides by the trace's id alone, so every service decides alike.
            sampler=TraceIdRatioBased(ratio),
            resource=Resource.create({"service.name": f"sandmesh-{service}"}),
            shutdown_on_exit=False,
        )
        exporter = OTLPSpanExporter(f"{endpoint}/v1/traces", timeout=EXPORT_SECONDS)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, schedule_delay_millis=BATCH_MILLISECONDS)
        )
        self._tracer = self._provider.get_tracer("sandmesh")

    def start(self, method: str, request_id: str, headers: Mapping[str, Any]) -> Span:
        parent = _PROPAGATOR.extract({"traceparent": headers.get("traceparent", "")})
        attributes = {"rpc.system": "grpc", "sandmesh.request_id": request_id}
        return Span(self._tracer.start_span(method, parent, trace.SpanKind.SERVER, attributes))

    def close(self) -> None:
        self._provider.shutdown()
