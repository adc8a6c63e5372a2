"""Matches an HTTP request to a method, by the `google.api.http` rules that Envoy follows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from google.api import http_pb2

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.methods import Method, Plane

VARIABLE = re.compile(r"\{([\w.]+)(?:=([^}]+))?\}")
_CUSTOM_VERB = re.compile(r"(.*):(\w+)")


@dataclass(frozen=True)
class Route:
    """One HTTP rule of a method, with its path template compiled."""

    method: Method
    http_method: str
    template: str
    # The request's field that the body fills, `*` for all of them, or empty for no body.
    body: str
    variables: tuple[str, ...]
    custom_verb: str
    pattern: re.Pattern[str]

    @classmethod
    def of(cls, method: Method, rule: http_pb2.HttpRule) -> "Route":
        http_method = str(rule.WhichOneof("pattern"))
        template: str = getattr(rule, http_method)
        with_verb = _CUSTOM_VERB.fullmatch(template)
        path, verb = with_verb.groups() if with_verb else (template, "")
        parts = VARIABLE.split(path)
        pattern = re.escape(parts[0])
        for segments, literal in zip(parts[2::3], parts[3::3], strict=True):
            inner = re.escape(segments or "*").replace(r"\*\*", ".+").replace(r"\*", "[^/]+")
            pattern += f"({inner}){re.escape(literal)}"
        variables = tuple(parts[1::3])
        return cls(
            method, http_method.upper(), template, rule.body, variables, verb, re.compile(pattern)
        )


def routes_of(methods: Iterable[Method]) -> list[Route]:
    return [Route.of(method, rule) for method in methods for rule in method.http_rules]


class Router:
    """Finds a request's route, or explains why it has none."""

    def __init__(self, methods: Iterable[Method]) -> None:
        # A literal segment wins over a variable.
        self._routes = sorted(routes_of(methods), key=lambda route: len(route.variables))
        self._verbs = {route.custom_verb for route in self._routes}

    def match(self, plane: Plane, http_method: str, path: str) -> tuple[Route, dict[str, str]]:
        """The route, and its variables as they stand in the path."""
        # A colon may also be part of a name, as in `python:3.13`.
        stem, _, verb = path.rpartition(":")
        if not verb or verb not in self._verbs:
            stem, verb = path, ""
        near = []
        for route in self._routes:
            if route.custom_verb == verb and (found := route.pattern.fullmatch(stem)):
                if route.http_method == http_method and route.method.plane is plane:
                    return route, dict(zip(route.variables, found.groups(), strict=True))
                near.append(route)
        if here := sorted({route.http_method for route in near if route.method.plane is plane}):
            hint = f"this path takes {' or '.join(here)}"
        elif near:
            hint = f"it is on the {near[0].method.plane} plane, which has its own port"
        else:
            hint = "GET /openapi.json lists the routes"
        raise ServiceError(Reason.UNKNOWN_METHOD, f"no route {http_method} {path[:200]}; {hint}")
