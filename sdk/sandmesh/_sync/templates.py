# Generated from sandmesh/_async/templates.py by scripts/generate. DO NOT EDIT.
"""`client.templates`: builds, reads, deletes and restricts templates."""

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from google.longrunning.operations_pb2 import Operation
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sandmesh import _convert, _limits, _requests, records
from sandmesh._requests import Login, Rules, Seconds
from sandmesh._sync import runtime
from sandmesh._sync.builds import call_when_built, follow_log, read_log
from sandmesh._sync.catalog import ResourceClient
from sandmesh.errors import InvalidArgumentError, SandmeshError
from sandmesh.v1 import operations_pb2
from sandmesh.v1 import templates_pb2 as pb

PathLike = str | os.PathLike[str]
Command = str | Sequence[str]

_UPLOAD_PIECE_BYTES = 2 << 20


class Templates(ResourceClient):
    """`client.templates`: builds and manages the templates that sandboxes start from."""

    def get(self, name: str) -> records.Template:
        """Returns a template, by name or digest."""
        request = _convert.to_message(pb.GetTemplateRequest, name=name)
        return self._connection.fetch(request, pb.Template, records.Template)

    def build(
        self,
        name: str,
        *,
        image: str | None = None,
        archive: PathLike | None = None,
        context: PathLike | None = None,
        dockerfile: str | os.PathLike[str] | None = None,
        sandbox: str | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        secrets: Mapping[str, str | bytes] | None = None,
        login: Login | Mapping[str, Login] | None = None,
        policy: str | records.NetworkPolicy | None = None,
        allow: Sequence[str] | None = None,
        deny: Sequence[str] | None = None,
        rules: Rules | None = None,
        allow_public: bool | None = None,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        start: Command | bool = False,
        ready_port: int | None = None,
        ready_path: str | None = None,
        ready_command: Command | None = None,
        ready_timeout: Seconds | None = None,
        no_cache: bool = False,
        extra_names: Sequence[str] | None = None,
        timeout: Seconds | None = None,
        on_log: Callable[[str], object] | None = None,
    ) -> records.Template:
        """Builds a template from one source, and points `name` at the result.

        The source is `image`, `archive`, `sandbox`, or a Dockerfile. If this call is interrupted,
        the build is cancelled. `policy`, `allow`, `deny`, `rules` and `allow_public` are the
        network policy of the `RUN` steps, and `vcpus`, `memory_mib` and `disk_mib` the size of
        their VM, as for `Client.create`. That size becomes the default of the template's sandboxes;
        what is not given comes from the template or sandbox that it is built on.

        Args:
            name: `name` or `name:tag`.
            image: An image in a registry, such as `python:3.13-slim`.
            archive: A `docker save` file, or an OCI layout as a folder or a tar.
            context: A folder or a tar, with the files that a Dockerfile may copy.
            dockerfile: The text itself or a `Path`; by default, the one in `context`.
            sandbox: A sandbox whose files become the template.
            build_args: Values for the Dockerfile's `ARG`s.
            target: The stage to build; by default, the last.
            secrets: Values for `RUN --mount=type=secret`, by id. They are masked in the log.
            login: A username and password for `image`, or a mapping from registries to such pairs.
            start: A command to have running in every new sandbox. `True` means the image's own.
            ready_port: `start` is ready when something listens on this port.
            ready_path: `start` is ready when a GET of this path on `ready_port` succeeds.
            ready_command: `start` is ready when this command exits with 0.
            ready_timeout: How long `start` may take to be ready; 60 seconds by default.
            no_cache: Runs every step again.
            extra_names: More names to point at the result, together with `name`.
            timeout: For the whole build; 1 hour by default.
            on_log: Called with each piece of the build's log.
        """
        probe = _requests.drop_none(
            ready_port=ready_port,
            ready_path=ready_path,
            ready_argv=_argv(ready_command),
            ready_timeout=ready_timeout,
        )
        if probe and start is False:
            raise InvalidArgumentError("a readiness probe needs a start command", field="start")
        if sum(each is not None for each in (image, archive, dockerfile or context, sandbox)) != 1:
            message = "give one source: image, archive, sandbox, or a context or dockerfile"
            raise InvalidArgumentError(message)
        logins = login if isinstance(login, Mapping) else {"": login} if login else {}
        request = _convert.to_message(
            pb.BuildTemplateRequest,
            name=name,
            image=image,
            dockerfile=_dockerfile_text(dockerfile, context),
            sandbox_id=sandbox,
            build_args=build_args,
            target=target,
            registry_logins=[
                {"registry": registry, "username": username, "password": password}
                for registry, (username, password) in logins.items()
            ],
            network_policy=_requests.network_policy(policy, allow, deny, rules, allow_public),
            resources=_requests.drop_none(vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib),
            start=None if start is False else {"argv": _argv(start), **probe},
            no_cache=no_cache,
            extra_names=extra_names,
            timeout=timeout,
            secrets=_build_secrets(secrets or {}),
            dockerignore=_own_ignore_rules(dockerfile, context),
        )
        begin = partial(call_when_built, self._connection, request, Operation, on_log)
        if archive is not None:
            with self._uploading(Path(archive), "archive") as request.archive_upload_id:
                operation = begin()
        elif context is not None:
            # First, since a context may take minutes to upload.
            self._check(request.dockerfile, build_args, target, secrets)
            rules_text = request.dockerignore if request.HasField("dockerignore") else None
            uploading = self._uploading(Path(context), "context", rules_text)
            with uploading as request.context_upload_id:
                operation = begin()
        else:
            operation = begin()
        return self._follow(operation, on_log)

    def prepare(
        self,
        name: str | None = None,
        *,
        image: str | None = None,
        login: Login | None = None,
        refresh: bool = False,
        on_log: Callable[[str], object] | None = None,
    ) -> records.Template:
        """Returns the template that a create would use, and builds it if this is its first use.

        A built-in template is also booted, so that the first create of its default size is quick.
        Give a template's `name`, such as `docker`, or an `image`. The other arguments are as for
        `Client.create`.
        """
        if (name is None) == (image is None):
            raise InvalidArgumentError("give a template's name or an image")
        pull = _requests.image_pull(login, refresh)
        request = _convert.to_message(pb.PrepareTemplateRequest, name=name, image=image, pull=pull)
        template = call_when_built(self._connection, request, pb.Template, on_log)
        return _convert.to_record(records.Template, template)

    def check(
        self,
        *,
        context: PathLike | None = None,
        dockerfile: str | os.PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        secrets: Iterable[str] | None = None,
    ) -> None:
        """Raises `InvalidArgumentError` with all of a Dockerfile's mistakes, and builds nothing.

        The arguments are those of `build`, of whose `secrets` only the ids are sent. No image is
        read and nothing is uploaded, so a mistake that depends on either is left to the build.
        """
        self._check(_dockerfile_text(dockerfile, context), build_args, target, secrets)

    def logs(self, build: str, *, offset: int = 0) -> Generator[bytes, None, None]:
        """Yields a build's log from the byte `offset`, and follows it until the build ends.

        `build` is a build's id, or the name of the template that it made.
        """
        if not build.startswith("bld_"):
            provenance = (self.get(build)).provenance
            if provenance is None:
                raise InvalidArgumentError(f"{build!r} is built in, and has no log", field="build")
            build = provenance.build_id
        with runtime.closing(read_log(self._connection, build, offset)) as chunks:
            for chunk in chunks:
                yield chunk.data

    def cancel(self, build_id: str) -> None:
        """Stops a running build."""
        self._connection.call(_convert.to_message(pb.CancelBuildRequest, build_id=build_id), Empty)

    def get_build(self, build_id: str) -> records.Build:
        """Returns a build of the last 7 days."""
        request = _convert.to_message(pb.GetBuildRequest, build_id=build_id)
        return self._connection.fetch(request, pb.Build, records.Build)

    def builds(self, name: str | None = None) -> Sequence[records.Build]:
        """Returns the builds of the last 7 days, the newest first: all, or those of one name."""
        request = _convert.to_message(pb.ListBuildsRequest, name=name)
        return self._connection.fetch_all(request, pb.ListBuildsResponse, records.Build)

    def tag(self, name: str, *new_names: str) -> records.Template:
        """Points more names at the template that has this name or digest."""
        request = _convert.to_message(pb.TagTemplateRequest, name=name, new_names=new_names)
        return self._connection.fetch(request, pb.Template, records.Template)

    def delete(self, name: str) -> None:
        """Deletes a name, or a digest with all its names.

        Sandboxes and snapshots are unaffected.
        """
        self._connection.call(_convert.to_message(pb.DeleteTemplateRequest, name=name), Empty)

    def restriction(self) -> records.TemplateRestriction:
        """Returns which template digests new sandboxes may use, as set by `restrict`."""
        request, reply = pb.GetTemplateRestrictionRequest(), pb.TemplateRestriction
        return self._connection.fetch(request, reply, records.TemplateRestriction)

    def restrict(
        self, digests: Sequence[str] | None, *, etag: str | None = None
    ) -> records.TemplateRestriction:
        """Allows new sandboxes only of these digests; `None` allows any. Needs an admin's login.

        With the restriction's `etag`, raises `ConflictError` if another change came first.
        """
        kind, reply = pb.SetTemplateRestrictionRequest, pb.TemplateRestriction
        request = _convert.to_message(
            kind, enforced=digests is not None, digests=digests, etag=etag
        )
        return self._connection.fetch(request, reply, records.TemplateRestriction)

    def list(self, name: str | None = None) -> list[records.Template]:
        """Returns the project's templates and the built-in ones, or only the tags of one name."""
        request = _convert.to_message(pb.ListTemplatesRequest, name=name)
        return self._connection.fetch_all(request, pb.ListTemplatesResponse, records.Template)

    def _check(
        self,
        text: str | None,
        build_args: Mapping[str, str] | None,
        target: str | None,
        secret_ids: Iterable[str] | None,
    ) -> None:
        request = _convert.to_message(
            pb.CheckDockerfileRequest,
            dockerfile=text,
            build_args=build_args,
            target=target,
            secret_ids=[*secret_ids] if isinstance(secret_ids, Mapping) else secret_ids,
        )
        self._connection.call(request, Empty)

    @contextlib.contextmanager
    def _uploading(self, path: Path, field: str, rules: str | None = None) -> Iterator[str]:
        """Uploads a file or folder and yields the upload's id. Deletes it if the block raises."""
        from sandmesh._build_inputs import open_packed

        call = self._connection.call
        with runtime.run_blocking(partial(open_packed, path, field, rules)) as file:
            size = os.fstat(file.fileno()).st_size
            if not size:
                raise InvalidArgumentError(f"{path} is empty, or is a pipe", field=field)
            upload = call(pb.CreateUploadRequest(size_bytes=size), pb.Upload)
            try:
                file.seek(0)
                for offset in range(0, size, _UPLOAD_PIECE_BYTES):
                    data = runtime.run_blocking(partial(file.read, _UPLOAD_PIECE_BYTES))
                    piece = pb.WriteUploadRequest(upload_id=upload.id, offset=offset, data=data)
                    call(piece, pb.Upload)
                yield upload.id
            except BaseException:
                self._send_clean_up(pb.DeleteUploadRequest(upload_id=upload.id))
                raise

    def _follow(
        self, operation: Operation, on_log: Callable[[str], object] | None
    ) -> records.Template:
        """Waits for a build, passing its log to `on_log`. Cancels the build if interrupted."""
        build_id = operations_pb2.OperationMetadata.FromString(operation.metadata.value).build_id
        try:
            if on_log:
                follow_log(self._connection, build_id, on_log)
            template = self._connection.wait_for_result(operation, pb.Template)
        except SandmeshError as error:
            error.add_note(f"the build's log: sandmesh template logs {build_id}")
            raise
        except BaseException:
            self._send_clean_up(pb.CancelBuildRequest(build_id=build_id))
            raise
        return _convert.to_record(records.Template, template)

    def _send_clean_up(self, request: Message) -> None:
        """Sends a request that undoes something, shielded from cancellation. Ignores its errors."""

        def send() -> None:
            deadline = time.monotonic() + _limits.CLEAN_UP_SECONDS
            with contextlib.suppress(SandmeshError):
                self._connection.call(request, Empty, deadline=deadline)

        runtime.run_shielded(send)


def _argv(command: Command | bool | None) -> Sequence[str] | None:
    if isinstance(command, str):
        return ["/bin/sh", "-c", command]
    return None if isinstance(command, bool) else command


def _build_secrets(secrets: Mapping[str, str | bytes]) -> Sequence[Mapping[str, object]]:
    if not isinstance(secrets, Mapping) or not all(
        isinstance(value, str | bytes) for value in secrets.values()
    ):
        raise InvalidArgumentError("secrets maps each id to a str or bytes", field="secrets")
    # The environment has what is not UTF-8 as surrogates.
    return [
        {
            "id": name,
            "value": value.encode(errors="surrogateescape") if isinstance(value, str) else value,
        }
        for name, value in secrets.items()
    ]


def _own_ignore_rules(dockerfile: PathLike | None, context: PathLike | None) -> str | None:
    from sandmesh._build_inputs import DOCKERFILE, read_own_rules

    if context is None or isinstance(dockerfile, str):
        return None
    return read_own_rules(Path(dockerfile or Path(context, DOCKERFILE)))


def _dockerfile_text(dockerfile: PathLike | None, context: PathLike | None) -> str | None:
    from sandmesh._build_inputs import DOCKERFILE, read_dockerfile

    if isinstance(dockerfile, str):
        if len(dockerfile.split()) == 1:
            message = "dockerfile is a Dockerfile's text; to name a file, pass a pathlib.Path"
            raise InvalidArgumentError(message, field="dockerfile")
        return dockerfile
    if dockerfile is not None:
        return read_dockerfile(Path(dockerfile))
    return None if context is None else read_dockerfile(Path(context, DOCKERFILE))
