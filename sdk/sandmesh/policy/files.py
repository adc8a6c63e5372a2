"""Reads policy files, which have a rule on each line or the API's JSON form."""

import json
import re

from google.protobuf import json_format

from sandmesh._text import decode_saved
from sandmesh.policy.compiler import compile_policy
from sandmesh.policy.errors import RuleError, quote
from sandmesh.policy.limits import MAX_POLICY_FILE_BYTES
from sandmesh.v1.network_pb2 import NetworkPolicy

_COMMENT = re.compile(r"(^|\s)#.*")
_ACTION = re.compile(r"(allow|deny):?\s+(.*)", re.IGNORECASE)
_ALLOW_PUBLIC = re.compile(r"allow[ _-]public", re.IGNORECASE)
_POSITION = re.compile(r"\b(?:allow|deny)\[\d+\]")


def read_policy_file(data: bytes) -> NetworkPolicy:
    """Parses and validates a policy file.

    It is JSON, or lines of `RULE`, `allow RULE`, `deny RULE`, `allow_public` or `# ...`.
    """
    if len(data) > MAX_POLICY_FILE_BYTES:
        raise RuleError(f"a policy file has at most {MAX_POLICY_FILE_BYTES} bytes")
    try:
        text = decode_saved(data)
    except ValueError as error:
        raise RuleError(str(error)) from None
    return _read_json(text) if text.lstrip().startswith("{") else _read_lines(text)


def _read_lines(text: str) -> NetworkPolicy:
    policy = NetworkPolicy()
    lines: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        # Files that were joined with `cat` keep their byte order marks.
        line = _COMMENT.sub("", line.lstrip("\ufeff")).strip()
        if _ALLOW_PUBLIC.fullmatch(line):
            policy.allow_public = True
        elif line.rstrip(":").lower() in ("allow", "deny"):
            raise RuleError("its rule goes on the same line", field=f"line {number}", rule=line)
        elif line:
            action = _ACTION.fullmatch(line)
            field, rule = (action[1].lower(), action[2]) if action else ("allow", line)
            rules = getattr(policy, field)
            lines[f"{field}[{len(rules)}]"] = f"line {number}"
            rules.append(rule)
    try:
        compile_policy(policy)
    except RuleError as error:
        cause = _POSITION.sub(lambda match: lines.get(match[0], match[0]), error.cause)
        raise RuleError(cause, field=lines[error.field], rule=error.rule) from None
    return policy


def _read_json(text: str) -> NetworkPolicy:
    try:
        fields = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
        policy = json_format.ParseDict(fields, NetworkPolicy())
    except json.JSONDecodeError as error:
        raise RuleError(f"not valid JSON: {error.msg}", field=f"line {error.lineno}") from None
    except (json_format.ParseError, RecursionError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise RuleError(f"not a network policy: {quote(cause)}") from None
    policy.ClearField("effective_rules")
    compile_policy(policy)
    return policy


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise RuleError("an object gives one field twice")
    return fields
