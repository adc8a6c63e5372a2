# Generated from sandmesh/_async/catalog.py by scripts/generate. DO NOT EDIT.
"""The client's calls on snapshots, policies, secrets, workers, VMMs, operations and quotas."""

from collections.abc import Sequence

from google.protobuf.empty_pb2 import Empty

from sandmesh import _requests, records
from sandmesh._convert import to_failure, to_message, to_record
from sandmesh._requests import UNCHANGED, LabelFilter, Rules, Seconds, Unchanged
from sandmesh._sync.connection import Connection
from sandmesh.v1 import (
    operations_pb2,
    policies_pb2,
    quotas_pb2,
    secrets_pb2,
    snapshots_pb2,
    vmms_pb2,
    workers_pb2,
)


class ResourceClient:
    """Base class for the calls on one kind of resource, such as `client.snapshots`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection


class Snapshots(ResourceClient):
    """`client.snapshots`: reads and deletes snapshots. `Sandbox.snapshot` creates them."""

    def get(self, snapshot_id: str) -> records.Snapshot:
        """Returns a snapshot, by id or alias."""
        request = to_message(snapshots_pb2.GetSnapshotRequest, snapshot_id=snapshot_id)
        return self._connection.fetch(request, snapshots_pb2.Snapshot, records.Snapshot)

    def delete(self, snapshot_id: str) -> None:
        """Deletes a snapshot. Sandboxes that started from it are unaffected."""
        request = to_message(snapshots_pb2.DeleteSnapshotRequest, snapshot_id=snapshot_id)
        self._connection.call(request, Empty)

    def list(
        self, *, labels: LabelFilter | None = None, sandbox_id: str | None = None
    ) -> list[records.Snapshot]:
        """Returns the snapshots that have all of `labels`, where `None` matches any value.

        With `sandbox_id`, returns only those that were taken of that sandbox.
        """
        label = _requests.label_filter(labels)
        request = to_message(snapshots_pb2.ListSnapshotsRequest, label=label, sandbox_id=sandbox_id)
        reply = snapshots_pb2.ListSnapshotsResponse
        return self._connection.fetch_all(request, reply, records.Snapshot)


class Policies(ResourceClient):
    """`client.policies`: manages named network policies.

    The one named `default` applies to a sandbox that is created without a policy.
    """

    def create(
        self,
        name: str,
        policy: records.NetworkPolicy | None = None,
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        rules: Rules = (),
        allow_public: bool = False,
        description: str = "",
    ) -> records.Policy:
        """Creates a named policy, from the rules in `policy` and those in the other arguments.

        `allow` and `deny` are short rules, such as `*.example.com`, and `rules` are in full form.
        `allow_public` allows any public destination that no rule denies.
        """
        content = _requests.network_policy(policy, allow, deny, rules, allow_public)
        named = {"name": name, "description": description, "network_policy": content}
        request = to_message(policies_pb2.CreatePolicyRequest, policy=named)
        return self._connection.fetch(request, policies_pb2.Policy, records.Policy)

    def get(self, name: str) -> records.Policy:
        """Returns a named policy."""
        request = to_message(policies_pb2.GetPolicyRequest, name=name)
        return self._connection.fetch(request, policies_pb2.Policy, records.Policy)

    def update(
        self,
        name: str,
        policy: records.NetworkPolicy | None = None,
        *,
        allow: Sequence[str] | None = None,
        deny: Sequence[str] | None = None,
        rules: Rules | None = None,
        allow_public: bool | None = None,
        description: str | None = None,
        etag: str | None = None,
    ) -> records.Policy:
        """Changes a policy, and returns once every sandbox that follows it has the change.

        Rules are given as for `create`, and giving any replaces them all. With the policy's `etag`,
        raises `ConflictError` if another change came first.
        """
        content = _requests.network_policy(policy, allow, deny, rules, allow_public)
        changes = _requests.drop_none(description=description, network_policy=content)
        if not changes:
            return self.get(name)
        request = to_message(
            policies_pb2.UpdatePolicyRequest,
            name=name,
            policy=changes,
            update_mask=_requests.field_mask(changes),
            etag=etag,
        )
        return to_record(
            records.Policy, self._connection.run_operation(request, policies_pb2.Policy)
        )

    def delete(self, name: str) -> None:
        """Deletes a policy that no sandbox follows."""
        self._connection.call(to_message(policies_pb2.DeletePolicyRequest, name=name), Empty)

    def list(self) -> list[records.Policy]:
        """Returns the project's named policies."""
        request, reply = policies_pb2.ListPoliciesRequest(), policies_pb2.ListPoliciesResponse
        return self._connection.fetch_all(request, reply, records.Policy)


class Secrets(ResourceClient):
    """`client.secrets`: manages credentials that the proxy adds to sandboxes' requests.

    No call returns a secret's value.
    """

    def create(
        self,
        name: str,
        value: str,
        *,
        hosts: Sequence[str],
        header: str | None = None,
        format: records.SecretFormat | None = None,
        username: str | None = None,
    ) -> records.Secret:
        """Creates a secret, which can then be attached to sandboxes.

        `hosts` are where the value may be sent, over TLS: `name`, `*.name` or `name:port`. It goes
        in `header`, by default `Authorization`. `format` is `"bearer"` by default; `username` is
        for `"basic"`.
        """
        secret = to_message(
            secrets_pb2.Secret,
            name=name,
            value=value,
            hosts=hosts,
            header=header,
            format=format,
            username=username,
        )
        request = secrets_pb2.CreateSecretRequest(secret=secret)
        return self._connection.fetch(request, secrets_pb2.Secret, records.Secret)

    def get(self, name: str) -> records.Secret:
        """Returns a secret, without its value."""
        request = to_message(secrets_pb2.GetSecretRequest, name=name)
        return self._connection.fetch(request, secrets_pb2.Secret, records.Secret)

    def rotate(
        self, name: str, value: str, *, hosts: Sequence[str] | None = None
    ) -> records.Secret:
        """Replaces a secret's value, and returns once no sandbox uses the old one.

        `hosts` are where the new value may be sent; by default, the same as before.
        """
        request = to_message(secrets_pb2.RotateSecretRequest, name=name, value=value, hosts=hosts)
        return to_record(
            records.Secret, self._connection.run_operation(request, secrets_pb2.Secret)
        )

    def delete(self, name: str) -> None:
        """Deletes a secret that is attached to no sandbox."""
        self._connection.call(to_message(secrets_pb2.DeleteSecretRequest, name=name), Empty)

    def list(self) -> list[records.Secret]:
        """Returns the project's secrets, without their values."""
        request, reply = secrets_pb2.ListSecretsRequest(), secrets_pb2.ListSecretsResponse
        return self._connection.fetch_all(request, reply, records.Secret)


class Workers(ResourceClient):
    """`client.workers`: lists and manages workers, each named by its id or its host."""

    def list(self) -> list[records.Worker]:
        """Returns the workers, with their health and capacity."""
        request, reply = workers_pb2.ListWorkersRequest(), workers_pb2.ListWorkersResponse
        return self._connection.fetch_all(request, reply, records.Worker)

    def cordon(self, worker: str) -> records.Worker:
        """Stops placing new sandboxes on a worker. Needs an operator's login."""
        request = to_message(workers_pb2.CordonWorkerRequest, worker_id=worker)
        return self._connection.fetch(request, workers_pb2.Worker, records.Worker)

    def uncordon(self, worker: str) -> records.Worker:
        """Lets a worker take sandboxes again, and ends its drain. Needs an operator's login."""
        request = to_message(workers_pb2.UncordonWorkerRequest, worker_id=worker)
        return self._connection.fetch(request, workers_pb2.Worker, records.Worker)

    def drain(self, worker: str, *, capacity_timeout: Seconds | None = None) -> records.Worker:
        """Cordons a worker and moves its sandboxes away. Needs an operator's login.

        Returns once nothing would be lost with the worker, or raises an error that says what is
        left and why. `capacity_timeout` is how long to wait for capacity on other workers.
        """
        kind = workers_pb2.DrainWorkerRequest
        request = to_message(kind, worker_id=worker, capacity_timeout=capacity_timeout)
        return to_record(
            records.Worker, self._connection.run_operation(request, workers_pb2.Worker)
        )

    def disk(self, worker: str) -> records.WorkerDisk:
        """Measures what is free on a worker's disk, and what uses it. Needs an operator's login."""
        request = to_message(workers_pb2.GetWorkerDiskRequest, worker_id=worker)
        return self._connection.fetch(request, workers_pb2.WorkerDisk, records.WorkerDisk)

    def prune(self, worker: str) -> records.Pruned:
        """Drops a worker's caches, and returns what that freed. Needs an operator's login."""
        request = to_message(workers_pb2.PruneWorkerRequest, worker_id=worker)
        reply = workers_pb2.PruneWorkerResponse
        return self._connection.fetch(request, reply, records.Pruned)

    def delete(self, worker: str) -> None:
        """Permanently removes a worker that has stopped reporting. Needs an operator's login."""
        self._connection.call(to_message(workers_pb2.DeleteWorkerRequest, worker_id=worker), Empty)


class Vmms(ResourceClient):
    """`client.vmms`: the VMM versions that sandboxes and snapshots depend on, for operators."""

    def retire(self, name: str, *, validate_only: bool = False) -> records.VmmRetirement:
        """Stops restoring memory that a VMM saved, and returns what depends on that VMM.

        A `name` without `/machine-N` means all of its machines. Nothing is deleted. With
        `validate_only`, nothing changes at all.
        """
        request = to_message(vmms_pb2.RetireVmmRequest, name=name, validate_only=validate_only)
        reply = vmms_pb2.RetireVmmResponse
        return self._connection.fetch(request, reply, records.VmmRetirement)

    def reinstate(self, name: str) -> list[records.Vmm]:
        """Undoes `retire`."""
        request = to_message(vmms_pb2.ReinstateVmmRequest, name=name)
        reply = self._connection.call(request, vmms_pb2.ReinstateVmmResponse)
        return [to_record(records.Vmm, vmm) for vmm in reply.vmms]

    def list(self) -> list[records.Vmm]:
        """Returns the VMM versions, with counts of what depends on each."""
        request, reply = vmms_pb2.ListVmmsRequest(), vmms_pb2.ListVmmsResponse
        return self._connection.fetch_all(request, reply, records.Vmm)


class Operations(ResourceClient):
    """`client.operations`: lists changes that take time, such as creates and suspends."""

    def list(
        self, *, sandbox_id: str | None = None, open_only: bool = False
    ) -> list[records.Operation]:
        """Returns the operations of the last 24 hours, oldest first.

        `sandbox_id` selects one sandbox's, and `open_only` those that have not ended.
        """
        kind = operations_pb2.ListOperationsRequest
        request = to_message(kind, sandbox_id=sandbox_id, open_only=open_only)
        pages = self._connection.pages(request, operations_pb2.ListOperationsResponse)
        return [
            to_record(
                records.Operation,
                operations_pb2.OperationMetadata.FromString(operation.metadata.value),
                name=operation.name,
                done=operation.done,
                failure=to_failure(operation.error) if operation.HasField("error") else None,
            )
            for page in pages
            for operation in page.operations
        ]


class Quotas(ResourceClient):
    """`client.quota`: reads and sets a project's limits."""

    def get(self, project: str | None = None) -> records.Quota:
        """Returns the limits and usage of this client's project.

        Naming a `project`, by id or name, needs an operator's login.
        """
        request = (
            quotas_pb2.GetQuotaRequest()
            if project is None
            else to_message(quotas_pb2.GetProjectQuotaRequest, project_id=project)
        )
        return self._connection.fetch(request, quotas_pb2.Quota, records.Quota)

    def update(
        self,
        project: str,
        *,
        sandboxes: int | Unchanged | None = UNCHANGED,
        active_sandboxes: int | Unchanged | None = UNCHANGED,
        vcpus: int | Unchanged | None = UNCHANGED,
        memory_mib: int | Unchanged | None = UNCHANGED,
        disk_mib: int | Unchanged | None = UNCHANGED,
        snapshots: int | Unchanged | None = UNCHANGED,
        templates: int | Unchanged | None = UNCHANGED,
        template_names: int | Unchanged | None = UNCHANGED,
        builds: int | Unchanged | None = UNCHANGED,
        uploads: int | Unchanged | None = UNCHANGED,
        etag: str | None = None,
    ) -> records.Quota:
        """Changes the limits that are given; `None` removes one. Needs an operator's login.

        For `templates`, `template_names`, `builds` and `uploads`, `None` restores the default.
        With the quota's `etag`, raises `ConflictError` if another change came first.
        """
        limits = _requests.drop_unchanged(
            sandboxes=sandboxes,
            active_sandboxes=active_sandboxes,
            vcpus=vcpus,
            memory_mib=memory_mib,
            disk_mib=disk_mib,
            snapshots=snapshots,
            templates=templates,
            template_names=template_names,
            builds=builds,
            uploads=uploads,
        )
        if not limits:
            return self.get(project)
        request = to_message(
            quotas_pb2.UpdateQuotaRequest,
            project_id=project,
            quota={"limits": limits},
            update_mask=_requests.field_mask(f"limits.{name}" for name in limits),
            etag=etag,
        )
        return self._connection.fetch(request, quotas_pb2.Quota, records.Quota)
