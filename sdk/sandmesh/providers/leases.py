"""Renews each sandbox's expiry while it is in use, so that a killed harness leaves none."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Mapping

from sandmesh._async import runtime
from sandmesh._async.client import AsyncClient
from sandmesh._async.sandbox import AsyncSandbox
from sandmesh.errors import NotFoundError, SandmeshError
from sandmesh.providers import limits
from sandmesh.providers.plans import Size
from sandmesh.providers.sharing import stop
from sandmesh.records import ForkChild, NetworkPolicy

logger = logging.getLogger(__name__)


class Lease:
    """The claim on one sandbox. It has its alias first, so it also covers a create that waits."""

    box: AsyncSandbox

    def __init__(
        self, client: AsyncClient, seconds: int, labels: Mapping[str, str], held: set["Lease"]
    ) -> None:
        self.alias = f"eval-{secrets.token_hex(8)}"
        self._client = client
        self._seconds = seconds
        self._labels = labels
        self._held = held
        self._keep = False
        self._tasks = [asyncio.create_task(self._renew())]
        held.add(self)

    async def create(
        self,
        policy: NetworkPolicy,
        size: Size | None = None,
        *,
        template: str | None = None,
        snapshot: str | None = None,
    ) -> AsyncSandbox:
        """Creates the sandbox, waiting for room if it must."""
        self.box = await self._client.create(
            template,
            snapshot=snapshot,
            alias=self.alias,
            labels=self._labels,
            policy=policy,
            ttl=self._seconds,
            # Its services must go on while the model thinks.
            idle_action="none",
            capacity_timeout=limits.CAPACITY_SECONDS,
            **(vars(size) if size else {}),
        )
        return self.box

    async def fork(self, parent: AsyncSandbox) -> AsyncSandbox:
        """Makes the sandbox a copy of `parent`, whose policy and expiry it begins with."""
        child = ForkChild(self.alias, labels=self._labels)
        (self.box,) = await parent.fork(children=[child], capacity_timeout=limits.CAPACITY_SECONDS)
        return self.box

    def suspend_after(self, user: asyncio.Task[object]) -> None:
        """Frees the VM's room when the task `user` ends without a release. A use wakes it again."""

        async def suspend() -> None:
            await asyncio.wait([user])
            try:
                await self.box.suspend()
            except SandmeshError as error:
                logger.warning("could not suspend sandbox %s: %s", self.alias, error)

        self._tasks.append(asyncio.create_task(suspend()))

    @contextlib.asynccontextmanager
    async def released_on_error(self) -> AsyncIterator[None]:
        """Deletes the sandbox if the block raises or is cancelled."""
        try:
            yield
        except BaseException:
            await self.release()
            raise

    async def release(self, *, keep: bool = False) -> None:
        """Deletes the sandbox, or with `keep`, leaves it for good. A later call keeps it too."""
        self._keep |= keep

        async def end() -> None:
            await asyncio.gather(*map(stop, self._tasks))
            box = self._client.sandbox(self.alias)
            try:
                await (box.update(ttl=None, idle_action="suspend") if self._keep else box.delete())
            except SandmeshError as error:
                if self in self._held:
                    logger.warning("sandbox %s is left to expire: %s", self.alias, error)
            # Only now, so that a run that ends meanwhile does not close its client too soon.
            self._held.discard(self)

        if self in self._held:
            await runtime.run_shielded(end)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._seconds / limits.RENEWALS_PER_EXPIRY)
            try:
                # Not found while its template is still being built.
                with contextlib.suppress(NotFoundError):
                    await self._client.sandbox(self.alias).update(ttl=self._seconds)
            except SandmeshError as error:
                logger.warning("could not put off the expiry of sandbox %s: %s", self.alias, error)
