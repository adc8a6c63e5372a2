"""The stack's first administrator and API key, and the profile through which clients find them."""

import contextlib
import errno
import os
import pwd
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import grpc
from pydantic import BaseModel, Field, ValidationError

from sandmesh.errors import ConfigurationError
from sandmesh.profile import Profile, load_profile, profile_path, save_profile
from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1 import authority_pb2, authority_pb2_grpc
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_local.limits import CALL_SECONDS
from sandmesh_local.stack.channels import channel_to, describe_error


class Credentials(BaseModel):
    """The content of `credentials.json`."""

    version: Literal[1] = 1
    project_id: str
    project: str
    username: str
    password: str = Field(repr=False)
    api_key: str = Field(repr=False)


def credentials_path(settings: Settings) -> Path:
    return settings.home / Service.LOCAL / "credentials.json"


def bootstrap(settings: Settings) -> Credentials:
    """The stored credentials, or new ones if there are none that the token service knows."""
    path = credentials_path(settings)
    stored = read_credentials(path)
    request = authority_pb2.BootstrapRequest(stored_project_id=stored.project_id if stored else "")
    with channel_to(settings, Service.TOKENS) as channel:
        try:
            answer = authority_pb2_grpc.BootstrapServiceStub(channel).Bootstrap(
                request, timeout=CALL_SECONDS, wait_for_ready=True
            )
        except grpc.RpcError as error:
            raise StartupError(f"cannot make the first API key: {describe_error(error)}") from None
    if stored and not answer.api_key:
        return stored
    made = Credentials(
        project_id=answer.project_id,
        project=answer.project,
        username=answer.username,
        password=answer.password,
        api_key=answer.api_key,
    )
    write_atomically(path, f"{made.model_dump_json(indent=2)}\n".encode())
    return made


def read_credentials(path: Path) -> Credentials | None:
    try:
        return Credentials.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise StartupError(
            f"{path} is damaged or from a newer version; upgrade, or delete it to get a new"
            " password and first key"
        ) from None


def calling_user() -> pwd.struct_passwd | None:
    """Who ran sudo, unless that was root."""
    try:
        user = pwd.getpwuid(int(os.environ["SUDO_UID"]))
    except (KeyError, ValueError, OverflowError):
        return None
    return user if user.pw_uid else None


def write_profile(settings: Settings, profile: Profile) -> Path:
    """Writes the profile where the caller's own `sandmesh` will look for it."""
    user = calling_user()
    path = profile_path(Path(user.pw_dir) if user else None).absolute()
    try:
        if user is None:
            save_profile(profile, path)
        elif os.environ.get("SANDMESH_HOME", "").strip():
            _hand_over(profile, settings.home / path.name, user)
        else:
            with _acting_as(user):
                save_profile(profile, path)
            # So that `sudo sandmesh run` works too.
            save_profile(profile, profile_path(Path(pwd.getpwuid(0).pw_dir)))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and _is_saved(profile, path, user):
            return path
        raise StartupError(
            f"the stack is running, but its profile {path} cannot be written: {error.strerror};"
            " fix that and run `sandmesh up` again"
        ) from None
    return path


def _is_saved(profile: Profile, path: Path, user: pwd.struct_passwd | None) -> bool:
    with (
        contextlib.suppress(ConfigurationError),
        _acting_as(user) if user else contextlib.nullcontext(),
    ):
        return load_profile(path) == profile
    return False


def _hand_over(profile: Profile, path: Path, user: pwd.struct_passwd) -> None:
    for each, text in profile.files(path).items():
        # Neither the rename nor the change of owner follows a link there.
        write_atomically(each, text.encode())
        os.chown(each, user.pw_uid, user.pw_gid, follow_symlinks=False)
    home = path.parent.stat()
    if home.st_uid != user.pw_uid:
        path.parent.chmod(home.st_mode | 0o011)


@contextlib.contextmanager
def _acting_as(user: pwd.struct_passwd) -> Iterator[None]:
    """Takes the user's effective ids while it is entered.

    With only the user's rights, their links lead nowhere that they could not go themselves.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(os.setgroups, os.getgroups())
        os.setgroups(os.getgrouplist(user.pw_name, user.pw_gid))
        undo.callback(os.setegid, os.getegid())
        os.setegid(user.pw_gid)
        undo.callback(os.seteuid, os.geteuid())
        os.seteuid(user.pw_uid)
        yield
