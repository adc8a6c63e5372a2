"""Fetches the URLs and Git repositories of `ADD`.

A guest fetches them, never the worker, so they are under the build's network policy as a `RUN` is.
"""

import base64
import hashlib
import json
import string
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common.dockerfile.copies import Download, Repository
from sandmesh_guest import download
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.templates import exporting, guest_tools, tars
from sandmesh_worker.templates.build_env import BuildEnv, BuildState
from sandmesh_worker.templates.context import Context, Source, new_file

_MAX_TIME_LINE_BYTES = 32
_CHECKOUT = "checkout"
# Prints the ids of what the ref names, which may be a tag, and of its commit.
_CLONE = f"""set -e; url=$1 ref=$2 submodules=$3 keep=$4
git init -q /{_CHECKOUT}; cd /{_CHECKOUT}; git remote add origin "$url"
if git fetch -q --depth=1 -- origin "$ref"; then ref=FETCH_HEAD
else
    # A server gives no single commit by a short id.
    case $ref in *[!0-9a-f]*) exit 1 ;; esac
    git fetch -q --tags origin
fi
git rev-parse --verify "$ref"; git rev-parse --verify "$ref^{{commit}}"
git checkout -q --detach "$ref"
[ -z "$submodules" ] || git submodule -q update --init --recursive >&2
[ "$keep" ] || find . -name .git -prune -exec rm -rf {{}} +"""


async def fetch_file(
    build: BuildEnv, state: BuildState, source: Download, folder: Path
) -> tuple[Context, list[Source]]:
    parts, body, budget = urlsplit(source.url), folder / "body", build.budget()
    url = quote(parts._replace(netloc=_host(parts), fragment="").geturl(), safe=string.punctuation)
    request = json.dumps({"url": url, "authorization": _authorization(build, parts)}).encode()
    with body.open("w+b") as file:

        def write(data: bytes) -> None:
            budget.spend(len(data))
            file.write(data)

        async with build.guest_at(state) as commands:
            result = await commands.run(guest_tools.python(download), stdin=request, stdout=write)
        await build.require_success(result, f"the download from {parts.hostname}")
        size = file.tell()
        file.seek(0)
        line = file.readline(_MAX_TIME_LINE_BYTES)
        if algorithm := source.checksum.partition(":")[0]:
            digest = await in_thread(hashlib.file_digest, file, algorithm)
            if (found := f"{algorithm}:{digest.hexdigest()}") != source.checksum:
                raise ValueError(f"the download has the checksum {found}, not {source.checksum}")
            file.seek(len(line))
        changed = min(int(line), tars.MAX_TIME) if line.strip().isdigit() else 0
        member = new_file(source.name, size - len(line), 0o600, changed)
        context = await in_thread(Context.of_files, folder / "plain", [(member, file)], budget)
    body.unlink()
    return context, context.find([source.name])


async def fetch_repository(
    build: BuildEnv, source: Repository, folder: Path
) -> tuple[Context, list[Source], str]:
    """Also returns the commit's id. It clones in a guest of `base`, which is sure to have Git."""
    parts, printed = urlsplit(source.url), bytearray()
    env = {"GIT_TERMINAL_PROMPT": "0"}
    if login := _git_login(build, parts):
        # So that no file of the repository has it.
        env |= {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{parts.scheme}://{login}@{_host(parts)}/.insteadOf",
            "GIT_CONFIG_VALUE_0": f"{parts.scheme}://{_host(parts)}/",
        }
    switches = ("yes" * on for on in (source.has_submodules, source.keeps_git_folder))
    url = parts._replace(netloc=_host(parts)).geturl()
    argv = ("/bin/sh", "-c", _CLONE, "sh", url, source.ref, *switches)
    state = await build.fetch(build.worker.base_template)
    async with build.guest_at(state) as commands:
        result = await commands.run(
            Process(argv=argv, env=env, user="0:0", cwd="/"),
            stdout=guest_tools.collecting(printed, "Git's output"),
        )
        await build.require_success(result, f"the clone from {parts.hostname}")
        ids = printed.decode(errors="replace").split() or [""]
        if not any(each.startswith(source.checksum) for each in ids):
            raise ValueError(f"{source.ref!r} is at {ids[-1][:64]!r}, not {source.checksum}")
        path = f"{_CHECKOUT}/{source.folder}"
        context = await exporting.export(build, commands, [_CHECKOUT], folder, parents=False)
    # Its files are no longer those of `base`.
    await build.vm.close()
    return context, context.find([path]), ids[-1]


def _host(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2]


def _secret(build: BuildEnv, *ids: str) -> str:
    value = next((build.secrets[each] for each in ids if each in build.secrets), b"")
    return value.decode(errors="replace").strip()


def _authorization(build: BuildEnv, parts: SplitResult) -> str:
    if token := _secret(build, f"HTTP_AUTH_TOKEN_{parts.hostname}"):
        return f"Bearer {token}"
    if parts.username is None:
        return _secret(build, f"HTTP_AUTH_HEADER_{parts.hostname}")
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def _git_login(build: BuildEnv, parts: SplitResult) -> str:
    token = _secret(build, f"GIT_AUTH_TOKEN.{parts.hostname}", "GIT_AUTH_TOKEN")
    if token and parts.scheme == "https" and parts.username is None:
        return f"x-access-token:{quote(token, safe='')}"
    return parts.netloc.rpartition("@")[0]
