"""Parses a guest's DNS query, decides it and builds the reply."""

import struct
import time
from collections.abc import Awaitable, Callable

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rrset
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from sandmesh.policy import Decision, InvalidNameError, Why, parse_labels
from sandmesh.v1.network_pb2 import EgressLogEntry
from sandmesh_egress import limits
from sandmesh_egress.resolver import records
from sandmesh_egress.sandboxes.sandbox import Answer, Sandbox

Resolve = Callable[[Sandbox, str, RdataType], Awaitable[Answer]]

_HEADER = struct.Struct("!HHHHHH")
_OPCODE_BITS = 0x7800
_MAX_TCP_REPLY_BYTES = 0xFFFF


def _bare_reply(packet: bytes, code: Rcode) -> bytes:
    identifier, flags, *_ = _HEADER.unpack_from(packet)
    flags = flags & (_OPCODE_BITS | dns.flags.RD) | dns.flags.QR | code
    return _HEADER.pack(identifier, flags, 0, 0, 0, 0)


async def reply_to(
    packet: bytes, sandbox: Sandbox, resolve: Resolve, *, tcp: bool = False
) -> bytes | None:
    """The reply. None for a packet that is no query, such as a forged reply."""
    if len(packet) < _HEADER.size:
        return None
    _, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & dns.flags.QR:
        return None
    if dns.opcode.from_flags(flags) != dns.opcode.QUERY:
        return _bare_reply(packet, Rcode.NOTIMP)
    if questions != 1 or len(packet) > limits.MAX_QUERY_BYTES:
        return _bare_reply(packet, Rcode.FORMERR)
    try:
        # Records and options that the guest added are never parsed.
        query = dns.message.from_wire(packet, question_only=True)
    except dns.exception.DNSException:
        return _bare_reply(packet, Rcode.FORMERR)
    response = dns.message.make_response(query, recursion_available=True)
    response.flags |= dns.flags.AA
    response.set_rcode(await _answer(query.question[0], response, sandbox, resolve))
    most = _MAX_TCP_REPLY_BYTES if tcp else limits.MAX_UDP_REPLY_BYTES
    return response.to_wire(max_size=most, prefer_truncation=True, want_shuffle=False)


async def _answer(
    question: dns.rrset.RRset, response: dns.message.Message, sandbox: Sandbox, resolve: Resolve
) -> Rcode:
    try:
        name = parse_labels(question.name.labels)
    except InvalidNameError:
        shown = question.name.to_text(omit_final_dot=True)
        _record(sandbox, shown, Decision(False, Why.INVALID_NAME))
        return Rcode.NXDOMAIN
    rdtype = question.rdtype
    decision = records.decide(sandbox.policy, name, rdtype)
    if rdtype == RdataType.PTR:
        # Tools look addresses up in passing. No rule would help, so none must be suggested.
        decision = Decision(False, Why.WRONG_PROTOCOL)
    if not decision.allowed:
        _record(sandbox, name, decision)
        return Rcode.NXDOMAIN
    relayed = rdtype in records.RELAYED_TYPES
    if question.rdclass != RdataClass.IN or not (relayed or rdtype == RdataType.A):
        return Rcode.NOERROR

    answer = await resolve(sandbox, name, rdtype)
    shown_type = rdtype.name if relayed else ""
    if answer.refusal:
        _record(sandbox, name, Decision(False, answer.refusal, decision.rule), shown_type)
        return Rcode.SERVFAIL if answer.temporary else Rcode.NXDOMAIN
    _record(sandbox, name, decision, shown_type)
    if answer.records is None:
        return Rcode.NXDOMAIN
    ttl = min(max(round(answer.fresh_until - time.monotonic()), 1), limits.MAX_ANSWER_TTL)
    if answer.records:
        response.answer.append(dns.rrset.from_rdata_list(question.name, ttl, answer.records))
    elif answer.addresses:
        # A loopback address, which an operator can list, would never leave the guest.
        # Any other address brings its packets to the proxy, which ignores it.
        reachable = (sandbox.link.node_address if a.is_loopback else a for a in answer.addresses)
        response.answer.append(
            dns.rrset.from_text_list(question.name, ttl, "IN", "A", list(map(str, reachable)))
        )
    return Rcode.NOERROR


def _record(sandbox: Sandbox, host: str, decision: Decision, record_type: str = "") -> None:
    sandbox.record(
        EgressLogEntry(
            kind=EgressLogEntry.KIND_DNS,
            allowed=decision.allowed,
            host=host,
            method=record_type,
            rule=decision.rule,
            reason=decision.reason,
        )
    )
