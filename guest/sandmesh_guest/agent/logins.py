"""Keeps the `PATH` that a login shell was given, which Debian's and Alpine's /etc/profile replace.

The shell gets a copy of it, and the first script in /etc/profile.d puts it back. So the scripts
that follow, and the user's own, add to it as they do on Ubuntu.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from sandmesh_guest.system_files import read_file, write_file

PATH_COPY = "SANDMESH_LOGIN_PATH"
_SCRIPT_PATH = "/etc/profile.d/00-sandmesh-path.sh"
_SCRIPT = f"""\
# Written by Sandmesh. Keeps the command's PATH, and adds the system's to one that lacks it.
case ":${{{PATH_COPY}-}}:" in
    ::) ;;
    *:/bin:* | *:/usr/bin:*) PATH=${PATH_COPY} ;;
    *) PATH=${PATH_COPY}:$PATH ;;
esac
""".encode()
_SHELLS = ("bash", "sh", "dash", "ash")


def is_login_shell(argv: Sequence[str]) -> bool:
    if os.path.basename(argv[0]) not in _SHELLS:
        return False
    options = takewhile(lambda word: word.startswith("-"), argv[1:])
    return any(word == "--login" or ("l" in word and word[1] != "-") for word in options)


def write_script() -> None:
    # On a full disk the command still runs.
    with suppress(OSError):
        if read_file(_SCRIPT_PATH) != _SCRIPT:
            write_file(_SCRIPT_PATH, _SCRIPT)
