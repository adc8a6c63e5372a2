"""`SecretService`: a project's secrets. No answer has a secret's value."""

from collections.abc import Sequence

import sqlalchemy as sa
from google.longrunning.operations_pb2 import Operation as OperationView
from google.protobuf.empty_pb2 import Empty

from sandmesh import policy as rules
from sandmesh.v1 import secrets_pb2 as pb
from sandmesh.v1.network_pb2 import SECRET_FORMAT_BEARER
from sandmesh.v1.secrets_pb2_grpc import SecretServiceServicer
from sandmesh_common.errors import Reason
from sandmesh_common.paging import Page
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api import named
from sandmesh_controller.api.base import Api, read_page
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.db.enums import Verb
from sandmesh_controller.db.network_models import Secret, SecretUse
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, operations, views
from sandmesh_controller.sandboxes import network_policy


class SecretApi(Api, SecretServiceServicer):
    """Serves `SecretService`. A rotation ends once it is in force on every user."""

    async def CreateSecret(self, request: pb.CreateSecretRequest, context: Context) -> pb.Secret:
        caller, spec = access.caller_of(context), request.secret

        def work(tx: Transaction) -> pb.Secret:
            named.admit(tx, Secret, caller, spec.name, limits.MAX_SECRETS_PER_PROJECT)
            secret = _checked(spec, "secret", 1, tx.now)
            secret.create_time.CopyFrom(secret.update_time)
            sealed = network_policy.seal_secret(tx, caller.project_id, secret)
            row = Secret(project_id=caller.project_id, name=spec.name, sealed_secret=sealed)
            tx.sql.add(row)
            return _view(tx, row)

        return await mutate(self._db, caller, request, pb.Secret, work)

    async def GetSecret(self, request: pb.GetSecretRequest, context: Context) -> pb.Secret:
        caller = access.caller_of(context)
        return await self._db.read(
            lambda tx: _view(tx, named.find(tx, Secret, caller, request.name))
        )

    async def ListSecrets(
        self, request: pb.ListSecretsRequest, context: Context
    ) -> pb.ListSecretsResponse:
        caller = access.caller_of(context)
        page = Page.of(request.page_size, request.page_token, "secrets", caller.project_id)
        own = [Secret.project_id == caller.project_id]
        found, token = await self._db.read(
            lambda tx: read_page(tx, page, Secret, Secret.name, own, lambda row: _view(tx, row))
        )
        return pb.ListSecretsResponse(secrets=found, next_page_token=token)

    async def RotateSecret(
        self, request: pb.RotateSecretRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Operation:
            row = named.find(tx, Secret, caller, request.name, lock=True)
            users = _users(tx, row)
            named.check_all_visible(caller, "secret", row.name, users)
            old = network_policy.open_secret(tx, row)
            old.value = request.value
            if request.hosts:
                old.hosts[:] = request.hosts
            new = _checked(old, "", old.version + 1, tx.now)
            new.create_time.CopyFrom(old.create_time)
            row.sealed_secret = network_policy.seal_secret(tx, caller.project_id, new)
            operation = operations.begin_many(tx, Verb.ROTATE_SECRET, caller, _view(tx, row))
            for sandbox in users:
                named.propagate(tx, Verb.SET_SECRETS, sandbox, operation)
            operations.finish_if_parts_ended(tx, operation)
            return operation

        return await self._operate(caller, request, work)

    async def DeleteSecret(self, request: pb.DeleteSecretRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            row = named.find(tx, Secret, caller, request.name, lock=True)
            named.check_unused(caller, row, _users(tx, row))
            tx.sql.delete(row)
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)


def _checked(spec: pb.Secret, field: str, version: int, now: float) -> pb.Secret:
    with network_policy.rule_errors(field, Reason.INVALID_FIELD):
        rules.check_secret(spec)
    return pb.Secret(
        name=spec.name,
        value=spec.value.strip(),
        hosts=[str(host) for host in rules.parse_secret_hosts(spec.hosts)],
        header=spec.header or rules.DEFAULT_SECRET_HEADER,
        format=spec.format or SECRET_FORMAT_BEARER,
        username=spec.username,
        version=version,
        update_time=views.timestamp(now),
    )


def _users(tx: Transaction, row: Secret) -> Sequence[Sandbox]:
    uses = sa.select(SecretUse.sandbox_id).where(
        SecretUse.project_id == row.project_id, SecretUse.name == row.name
    )
    return tx.sql.scalars(sa.select(Sandbox).where(Sandbox.id.in_(uses))).all()


def _view(tx: Transaction, row: Secret) -> pb.Secret:
    secret = network_policy.open_secret(tx, row)
    secret.ClearField("value")
    return secret
