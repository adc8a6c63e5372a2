"""Decides whether a relayed call gets an audit entry, and what the entry says."""

from dataclasses import dataclass

from google.protobuf.message import Message

from sandmesh_common.telemetry.calls import Call
from sandmesh_gateway import limits
from sandmesh_gateway.audit import resources
from sandmesh_gateway.audit.log import AuditLog
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.methods import Method, Plane


@dataclass
class AuditedCall:
    """Records one call in the audit log, once.

    That is when its first answer comes, which for a stream is long before its end.
    """

    audit_log: AuditLog
    audit_reads: bool
    method: Method
    call: Call
    caller: Caller | None
    address: str
    request: Message | None = None
    _recorded: bool = False
    _start_key: int | None = None

    def record_start(self) -> None:
        """Notes that a command or a mutation is about to be relayed."""
        if self.caller is not None and self.request is not None and self._has_effect:
            self._start_key = self.audit_log.record_start(
                self.method.path,
                self.caller,
                address=self.address,
                request_id=self.call.request_id,
                resources=resources.of_request(self.request, succeeded=False),
            )

    async def record_answer(self, response: bytes | None) -> None:
        """Records the call's success, and returns once its answer may go out."""
        self.record("OK", response)
        if self.caller is not None and self._has_effect:
            await self.audit_log.wait_for_commit(is_command=self.method.handling.audit_each_call)

    def record(self, outcome: str, response: bytes | None = None) -> None:
        if self._recorded:
            return
        self._recorded = True
        succeeded = outcome == "OK"
        public = self.method.permission.anonymous and not self.method.handling.issues_token
        # The room that a full backlog has left is for deletes and revocations.
        keeps_reads = self.audit_reads and not self.audit_log.full
        if public or (succeeded and self.method.only_reads and not keeps_reads):
            return
        named = {}
        if self.request is not None and self.caller is not None:
            if self.method.plane is Plane.DATA:
                named = resources.of_data_call(self.method, self.request, response)
            else:
                named = resources.of_request(self.request, succeeded=succeeded)
                if response is not None:
                    named |= resources.of_response(self.method, response)
        self.call.facts.update(
            self.audit_log.record(
                self.method.path,
                self.caller,
                outcome,
                address=self.address,
                request_id=self.call.request_id,
                resources=named,
                merge_seconds=self._merge_seconds,
                start_key=self._start_key,
            )
        )

    @property
    def _has_effect(self) -> bool:
        """Whether it is a command, or a management call that may change something."""
        if self.method.plane is Plane.DATA:
            return self.method.handling.audit_each_call
        return not self.method.only_reads

    @property
    def _merge_seconds(self) -> float:
        """The time within which repeats of this call share one entry."""
        if self.method.handling.audit_each_call:
            return 0
        if self.method.plane is Plane.DATA:
            # Otherwise each key that is typed into a terminal would be an entry.
            return limits.AUDIT_ATTACH_SECONDS
        # Otherwise anyone could fill the database with wrong keys.
        return limits.AUDIT_REFUSAL_SECONDS if self.caller is None else 0
