"""Makes a container trust the deployment's CA while it runs. The wrapper of runc calls it.

    python -m sandmesh_guest.runc create|delete RUNC_ARGUMENTS

The CA is written into the container's own files, since a mount over a bundle would fail the
container's `update-ca-certificates`. It is taken out again at the end, so that a built image has
nothing of it.
"""

import json
import marshal
import os
import sys
from collections.abc import Sequence
from glob import glob
from typing import Any

from sandmesh_guest.descriptors import PUBLIC_ROOTS
from sandmesh_guest.runc_link import CONTAINER_RECORDS
from sandmesh_guest.system_files import read_file
from sandmesh_guest.trust import edits, locations
from sandmesh_guest.trust.stores import Stores


def main(step: str, arguments: Sequence[str]) -> None:
    record = f"{CONTAINER_RECORDS}/{os.path.basename(arguments[-1])}"
    if step == "create":
        _create(_option(arguments, "--bundle", "-b") or ".", record)
    else:
        _delete(record)


def _create(bundle: str, record: str) -> None:
    pem, public_roots = read_file(locations.CERTIFICATE), read_file(PUBLIC_ROOTS)
    if not pem:
        return
    path = os.path.abspath(f"{bundle}/config.json")
    config = json.loads(read_file(path))
    root = os.path.join(os.path.dirname(path), config["root"]["path"])
    env, cwd = _variables(config["process"]), config["process"]["cwd"]
    os.makedirs(CONTAINER_RECORDS, mode=0o700, exist_ok=True)
    with open(path, "r+") as config_file, open(record, "wb") as record_file:
        # So that the image's links lead to its own files.
        os.chroot(root)
        stores = Stores(pem)
        stores.add_to_system(public_roots)
        stores.add_to_runtimes(locations.prefixes(env, cwd))
        if glob("/usr/lib*/libnss3.so") or glob("/usr/lib/*/libnss3.so"):
            stores.add_to_browsers(locations.homes())
        marshal.dump((root, pem, env, cwd, stores.edits.changes), record_file)
        # Otherwise its root is read-only, and the variables would name no file.
        if os.path.exists(locations.CERTIFICATE):
            _add_variables(config["process"])
            json.dump(config, config_file)
            config_file.truncate()


def _delete(record: str) -> None:
    with open(record, "rb") as file:
        os.unlink(record)
        root, pem, env, cwd, changes = marshal.load(file)
    # An engine that has lost its container has unmounted it already.
    if os.path.isdir(root):
        os.chroot(root)
        # If the container has installed ca-certificates, that folder is the package's by now.
        if os.path.exists("/usr/sbin/update-ca-certificates"):
            changes = [
                each for each in changes if each[0] != os.path.dirname(locations.CERTIFICATE)
            ]
        edits.revert(changes)
        Stores(pem).remove(locations.prefixes(env, cwd))


def _variables(process: dict[str, Any]) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in process.get("env") or ())


def _add_variables(process: dict[str, Any]) -> None:
    own = _variables(process)
    added = [f"{name}={value}" for name, value in locations.ENVIRONMENT.items() if name not in own]
    process["env"] = [*(process.get("env") or ()), *added]


def _option(arguments: Sequence[str], *names: str) -> str:
    for index, argument in enumerate(arguments[:-1]):
        name, equals, value = argument.partition("=")
        if name in names:
            return value if equals else arguments[index + 1]
    return ""


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
