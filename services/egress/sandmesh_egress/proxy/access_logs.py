"""Envoy's access logs, by which it tells the service that something has ended."""

from datetime import timedelta

from envoy_data_plane.envoy.config.accesslog import v3 as accesslog
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.extensions.access_loggers.filters.cel import v3 as cel
from envoy_data_plane.envoy.extensions.access_loggers.grpc import v3 as grpc_log
from envoy_data_plane.envoy.type.matcher import v3 as matcher
from envoy_data_plane.envoy.type.metadata import v3 as metadata
from envoy_data_plane.envoy.type.tracing import v3 as tracing
from envoy_data_plane.google.protobuf import Any

from sandmesh_egress.proxy import clusters, limits, verdicts

_FLUSH_INTERVAL = timedelta(milliseconds=100)


def on_end(service: core.GrpcService, check: str, key: str) -> accesslog.AccessLog:
    """Reports the end of whatever had `key` in its verdict, tagged with its value."""
    tag = tracing.CustomTag(
        tag=key,
        metadata=tracing.CustomTagMetadata(
            kind=metadata.MetadataKind(request=metadata.MetadataKindRequest()),
            metadata_key=clusters.metadata_key(check, key),
        ),
    )
    has_key = matcher.MetadataMatcher(
        filter=check,
        path=[matcher.MetadataMatcherPathSegment(key=key)],
        value=matcher.ValueMatcher(present_match=True),
    )
    wanted = accesslog.AccessLogFilter(
        metadata_filter=accesslog.MetadataFilter(matcher=has_key, match_if_key_not_found=False)
    )
    return _log(service, tag, wanted, limits.BUFFER_BYTES)


def on_failed_handshake(
    service: core.GrpcService, done_state: str, token_state: str
) -> accesslog.AccessLog:
    """Reports a connection that ends without the filter state `done_state`, tagged with its token.

    Envoy's own failure reason would miss the clients that hang up without an alert.
    """
    tag = tracing.CustomTag(
        tag=verdicts.HANDSHAKE_KEY, value=f"%FILTER_STATE({token_state}:PLAIN)%"
    )
    unfinished = cel.ExpressionFilter(expression=f"!('{done_state}' in filter_state)")
    wanted = accesslog.AccessLogFilter(
        extension_filter=accesslog.ExtensionFilter(name="cel", typed_config=Any.pack(unfinished))
    )
    # Unbuffered, since the log is read for a hint as soon as the client has exited.
    return _log(service, tag, wanted, 0)


def _log(
    service: core.GrpcService,
    tag: tracing.CustomTag,
    wanted: accesslog.AccessLogFilter,
    buffer_bytes: int,
) -> accesslog.AccessLog:
    common = grpc_log.CommonGrpcAccessLogConfig(
        log_name=tag.tag,
        grpc_service=service,
        buffer_flush_interval=_FLUSH_INTERVAL,
        buffer_size_bytes=buffer_bytes,
        custom_tags=[tag],
    )
    config = grpc_log.TcpGrpcAccessLogConfig(common_config=common)
    return accesslog.AccessLog(name=tag.tag, filter=wanted, typed_config=Any.pack(config))
