"""Rewrites the errors that Envoy and the gRPC library make themselves into the API's format."""

import base64
import json

from sandmesh_common.errors import STATUS_DETAILS_KEY, Reason, ServiceError
from sandmesh_gateway import limits
from sandmesh_gateway.auth.budgets import too_many_bad_tokens
from sandmesh_gateway.envoy.parts import Config, status_is
from sandmesh_gateway.http import errors

_TOO_LARGE = ServiceError(
    Reason.LIMIT_EXCEEDED, f"a request may be at most {limits.MAX_REQUEST_BYTES >> 20} MiB"
)
_HEADERS_TOO_LARGE = ServiceError(Reason.LIMIT_EXCEEDED, "the URL and headers are too large")
_TOO_SLOW = ServiceError(
    Reason.DEADLINE_EXCEEDED, f"the request was not sent within {limits.REQUEST_SECONDS} seconds"
)
_UNAVAILABLE = ServiceError(Reason.UNAVAILABLE, "a service is unreachable; try again")
_NO_ROUTE = ServiceError(Reason.UNKNOWN_METHOD, "no such route; GET /openapi.json lists them")
# Envoy puts its own explanation in place of the operator.
_MALFORMED = ServiceError(Reason.MALFORMED_REQUEST, "the request is malformed: %LOCAL_REPLY_BODY%")


def mappers() -> list[Config]:
    """Envoy's local reply mappers, for HTTP clients. The first that matches is used."""
    refused_by_the_check = {
        "filter": {"response_flag_filter": {"flags": ["UAEX"]}},
        "body_format_override": {
            "text_format_source": {"inline_string": "%LOCAL_REPLY_BODY%"},
            "content_type": "application/json",
        },
    }
    return [
        _mapper("GE", 500, _UNAVAILABLE) | {"status_code": 503},
        refused_by_the_check,
        _mapper("EQ", 404, _NO_ROUTE),
        _mapper("EQ", 408, _TOO_SLOW),
        _mapper("EQ", 413, _TOO_LARGE),
        _mapper("EQ", 429, too_many_bad_tokens()),
        _mapper("EQ", 431, _HEADERS_TOO_LARGE),
        _mapper("GE", 400, _MALFORMED),
    ]


def _mapper(comparison: str, status: int, error: ServiceError) -> Config:
    return {
        "filter": status_is(comparison, status),
        "body_format_override": {"json_format": errors.to_json(error)},
    }


def grpc_script() -> str:
    """Lua for gRPC clients: completes a failure that has a bare status code."""
    bare = {"2": _UNAVAILABLE, "8": _TOO_LARGE, "14": _UNAVAILABLE}
    rows = "".join(f'["{code}"] = {_lua_row(error)},\n' for code, error in bare.items())
    return f"""
        local errors = {{{rows}}}
        function envoy_on_response(handle)
          local headers = handle:headers()
          local error = errors[headers:get("grpc-status") or ""]
          if error and not headers:get("{STATUS_DETAILS_KEY}") then
            headers:replace("grpc-status", error[1])
            headers:replace("grpc-message", error[2])
            headers:replace("{STATUS_DETAILS_KEY}", error[3])
          end
        end
    """


def _lua_row(error: ServiceError) -> str:
    status = error.to_status()
    details = base64.b64encode(status.SerializeToString()).decode()
    return "{" + ", ".join(map(json.dumps, (str(status.code), status.message, details))) + "}"
