"""Finds the fields of a request that an older service would ignore, during an upgrade."""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import Message

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.methods import Descriptor
from sandmesh_gateway.rpc.strict_binary import is_map

# The API level at which each field came. See `sandmesh_common.rpc.api_levels`.
LEVELS = {
    "sandmesh.v1.BuildTemplateRequest.build_id": 1,
    "sandmesh.v1.BuildTemplateRequest.context_keys": 1,
    "sandmesh.v1.BuildTemplateRequest.extra_names": 1,
    "sandmesh.v1.BuildTemplateRequest.no_cache_from_line": 1,
    "sandmesh.v1.CreateUploadRequest.key": 1,
    "sandmesh.v1.Lifecycle.disk_only_on_run_timeout": 1,
    "sandmesh.v1.Lifecycle.wake_on_use_run_timeout": 1,
    "sandmesh.v1.ListAuditEntriesRequest.hide_reads": 2,
    "sandmesh.v1.ListAuditEntriesRequest.newest_first": 2,
    "sandmesh.v1.ListSandboxReportsRequest.newest_first": 2,
    "sandmesh.v1.ListSandboxesRequest.annotation": 1,
    "sandmesh.v1.ListTemplatesRequest.name": 1,
    "sandmesh.v1.NetworkRule.every_port": 1,
    "sandmesh.v1.Process.output_grace": 1,
    "sandmesh.v1.Process.tag": 1,
    "sandmesh.v1.Process.timeout_spares_descendants": 1,
    "sandmesh.v1.ReadBuildLogRequest.follow": 1,
    "sandmesh.v1.Sandbox.annotations": 1,
    "sandmesh.v1.SecretAttachment.inline": 1,
    "sandmesh.v1.Snapshot.disk_only": 1,
    "sandmesh.v1.SuspendSandboxRequest.disk_only": 1,
}


class NewField(NamedTuple):
    """A field that is set, and the level that it needs. Level 0 stands for none."""

    level: int = 0
    name: str = ""

    def refusal(self) -> ServiceError:
        """Retryable, since the next attempt may reach a replica that has been upgraded."""
        message = f"a service is too old for `{self.name}`; try again once it is upgraded"
        return ServiceError(Reason.UNAVAILABLE, message)


def newest_in(request: Message) -> NewField:
    return max(_new_fields(request), default=NewField())


def _new_fields(message: Message) -> Iterator[NewField]:
    field: Descriptor
    for field, value in message.ListFields():
        if level := LEVELS.get(field.full_name):
            yield NewField(level, field.name)
        if field.message_type:
            items = value.values() if is_map(field) else value if field.is_repeated else [value]
            for item in items:
                if isinstance(item, Message):
                    yield from _new_fields(item)
