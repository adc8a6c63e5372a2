"""Has skopeo copy an image, from a registry or an archive, into `blobs` in a folder."""

import base64
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh.v1.templates_pb2 import RegistryLogin
from sandmesh_common.dockerfile.references import Reference, parse_registry
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_common.settings.templates import Mirror
from sandmesh_common.tls_folder import read_extra_roots
from sandmesh_worker.documents import digest_of
from sandmesh_worker.templates import limits, registry_proxy, tar_jobs, tars
from sandmesh_worker.templates.confined_tools import (
    INSIDE,
    ToolSpec,
    make_tool_folder,
    run_confined,
)
from sandmesh_worker.templates.manifest_head import ManifestHead
from sandmesh_worker.templates.tar_check import TRANSPORTS
from sandmesh_worker.templates.unpacking import BLOBS

_SKOPEO = ("skopeo", "--insecure-policy", f"--tmpdir={INSIDE}", "--override-os=linux")
_LOGINS = "/logins.json"
_ARCHIVE = "archive.tar"


@dataclass(frozen=True)
class Pull:
    """One image in its registry."""

    reference: Reference
    spec: ToolSpec
    verifies_tls: bool
    head: ManifestHead

    async def resolve(self) -> str:
        """The digest that the reference has now, from its manifest. A registry counts a pull."""
        options = (f"--authfile={_LOGINS}", f"--tls-verify={self.verifies_tls}")
        source = f"docker://{self.reference}"
        raw = await run_confined(self.spec, *_SKOPEO, "inspect", "--raw", *options, source)
        digest = digest_of(raw)
        if self.reference.version.startswith("sha256:") and self.reference.version != digest:
            raise ValueError("the registry sent a manifest with another digest")
        return digest

    async def copy(self, digest: str) -> None:
        options = (f"--src-authfile={_LOGINS}", f"--src-tls-verify={self.verifies_tls}")
        source = f"docker://{replace(self.reference, version=digest)}"
        await _copy(self.spec, "--retry-times=2", *options, source)


@asynccontextmanager
async def pulling(
    settings: WorkerServiceSettings,
    reference: Reference,
    logins: Sequence[RegistryLogin],
    folder: Path,
    budget: tars.Budget,
    mirror: Mirror | None = None,
) -> AsyncIterator[Pull]:
    """Yields a `Pull` that connects only through a proxy. Errors in it become `PULL_FAILED`.

    A login goes only to the registry that it is for, so a mirror never sees its origin's.
    """
    registries, roots = settings.template_registries, read_extra_roots(settings.egress_extra_ca)
    if mirror:
        reference = mirror.of(reference)
        registries = (*registries, "http://" * mirror.plain + reference.registry)
    own = [login for login in logins if parse_registry(login.registry) == reference.registry]
    encoded = [base64.b64encode(f"{one.username}:{one.password}".encode()).decode() for one in own]
    auths = {reference.registry: {"auth": encoded[0]}} if own else {}
    files = {
        _LOGINS: json.dumps({"auths": auths}).encode(),
        "/etc/hosts": b"127.0.0.1 localhost\n",
        "/roots/extra.pem": roots,
    }
    async with registry_proxy.open_proxy(
        registries, settings.egress_deny, settings.egress_dns
    ) as proxy:
        env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), proxy.url)
        spec = replace(
            _tool_spec(folder, budget),
            network_namespace=proxy.namespace,
            env=env | {"SSL_CERT_DIR": "/roots"},
            files=files,
            seconds=limits.PULL_SECONDS,
        )
        plain = f"http://{reference.registry}" in registries
        try:
            endpoint = registry_proxy.endpoints_of(reference.registry)[0]
            if registry_proxy.is_loopback(endpoint[0]) and endpoint not in proxy.listed:
                raise ValueError(registry_proxy.refusal(endpoint))
            head = ManifestHead(proxy, reference, plain, encoded[0] if own else "", roots)
            yield Pull(reference, spec, verifies_tls=not plain, head=head)
        except ValueError as error:
            cause = proxy.problem or str(error)
            # A registry's error may repeat what it was sent.
            for secret in filter(None, (*encoded, *(login.password for login in own))):
                cause = cause.replace(secret, "***")
            raise ServiceError(Reason.PULL_FAILED, f"cannot pull {reference}: {cause}") from None


async def check_archive(upload: Path, folder: Path, budget: tars.Budget) -> str:
    """Puts a harmless copy of an uploaded archive in `folder`, and returns its source."""
    found = await tar_jobs.rewrite("archive", upload, folder / _ARCHIVE, budget)
    if found not in TRANSPORTS:
        raise ValueError("it is neither a `docker save` archive nor a tar of an OCI layout")
    # For skopeo's user. The folder keeps all others out.
    (folder / _ARCHIVE).chmod(0o444)
    return f"{TRANSPORTS[found]}:/{_ARCHIVE}"


async def copy_archive(source: str, folder: Path, budget: tars.Budget) -> None:
    archive = {f"/{_ARCHIVE}": folder / _ARCHIVE}
    await _copy(replace(_tool_spec(folder, budget), readable=archive), source)
    (folder / _ARCHIVE).unlink()


async def _copy(spec: ToolSpec, *arguments: str) -> None:
    target = f"dir:/{BLOBS}"
    await run_confined(spec, *_SKOPEO, "copy", "--quiet", "--remove-signatures", *arguments, target)
    spec.watch()


def _tool_spec(folder: Path, budget: tars.Budget) -> ToolSpec:
    """Confines skopeo. `blobs` is a mount of its own, so that it cannot be replaced by a link."""
    blobs = make_tool_folder(folder / BLOBS)

    def watch() -> None:
        size = 0
        for path in blobs.iterdir():
            with suppress(FileNotFoundError):
                size += path.lstat().st_blocks * 512
        budget.spend(max(0, size - budget.bytes))

    return ToolSpec(
        make_tool_folder(folder / "temporary"),
        writable={f"/{BLOBS}": blobs},
        memory_bytes=limits.GO_TOOL_MEMORY_BYTES,
        watch=watch,
    )
