"""The text of a stack's systemd unit and of its environment file, and where each goes."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import PREFIX, Settings, bare, settings_file
from sandmesh_common.settings.base import StackSettings
from sandmesh_local import limits
from sandmesh_local.stack.layout import search_path

UNITS = Path("/etc/systemd/system")
_VARIABLE_FILES = Path("/etc/sandmesh")
HEADER = "# Written by `sandmesh service install`. To change it, use `systemctl edit`.\n"
# Beside the settings: what `up` and the services read from the environment.
_PASSED_ON = re.compile(
    r"SUDO_UID|PYTHONPATH|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|(AWS|OTEL)_\w+|PG[A-Z_]+|(?i:(https?|all|no)_proxy)",
    re.ASCII,
)


def unit_name(settings: StackSettings) -> str:
    is_default = settings.home == StackSettings.model_fields["home"].default.resolve()
    return "sandmesh.service" if is_default else f"sandmesh-{settings.stack_id}.service"


def unit_path(settings: StackSettings) -> Path:
    return UNITS / unit_name(settings)


def variables_path(settings: StackSettings) -> Path:
    return (_VARIABLE_FILES / unit_name(settings)).with_suffix(".env")


def installed_unit(settings: StackSettings) -> str | None:
    """The text of the stack's unit, if `sandmesh service install` wrote one."""
    try:
        text = unit_path(settings).read_text(errors="replace")
    except OSError:
        return None
    return text if text.startswith(HEADER) else None


def runs_this_installation(settings: StackSettings) -> bool:
    return _start_line() in (installed_unit(settings) or "")


def _start_line() -> str:
    # An environment has its interpreter under several names, and the folder is what tells it apart.
    folder = Path(sys.executable).parent.resolve()
    python = folder / "python" if sys.prefix != sys.base_prefix else sys.executable
    # Through a shell only because systemd refuses a program whose own path has a quote in it.
    command = f"{_word(python)} -P -m sandmesh_local service run"
    return f"""ExecStart=:/bin/sh -c 'exec "$@"' sh {command}"""


def unit_text(settings: StackSettings) -> str:
    # Not the folders inside the home: the stack mounts and unmounts those itself.
    folders = (settings.home, settings.cache, Path(sys.prefix).resolve())
    return f"""{HEADER}[Unit]
Description=Sandmesh in {_word(settings.home)}
# systemd stops units in the reverse order, so all of these last until the sandboxes are suspended.
RequiresMountsFor={" ".join(map(_word, folders))}
Wants=network-online.target
After=network-online.target time-sync.target postgresql.service
StartLimitIntervalSec=0

[Service]
Type=notify
EnvironmentFile={variables_path(settings)}
{_start_line()}
SyslogIdentifier=sandmesh
Restart=on-failure
RestartSec={limits.UNIT_RESTART_SECONDS}
# A start may build the guest, and has limits of its own.
TimeoutStartSec=infinity
# Only the main process gets SIGTERM. It needs the services to suspend the sandboxes.
KillMode=mixed
TimeoutStopSec={limits.RECOVERY_SECONDS + limits.PARK_SECONDS + limits.WHOLE_STOP_SECONDS:.0f}
# The supervisor restarts a service that the kernel kills.
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""


def unit_variables(
    settings: Settings, environment: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The variables with which the unit gets the same settings, from any working directory."""
    variables = {name: value for name, value in environment.items() if _PASSED_ON.fullmatch(name)}
    for name, value in settings:
        if given := bare(environment.get(variable := PREFIX + name.upper(), "")):
            variables[variable] = str(value) if isinstance(value, Path) else given
    if environment.get(PREFIX + "CONFIG", "").strip():
        variables[PREFIX + "CONFIG"] = str(settings_file(environment))
    return variables | {"PATH": search_path()}


def variables_text(variables: Mapping[str, str]) -> str:
    """An environment file, which unlike the unit only root may read."""
    lines = []
    for name, value in sorted(variables.items()):
        if not re.sub(r"[\t\n]", "", value).isprintable():
            raise StartupError(f"{name} has a character that systemd does not take; change it")
        escaped = re.sub(r'["\\`$]', r"\\\g<0>", value)
        lines.append(f'{name}="{escaped}"\n')
    return "".join(lines)


def _word(path: Path | str) -> str:
    if not (text := str(path)).isprintable():
        raise StartupError(f"systemd cannot name the path {text!r}; use one of printable UTF-8")
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%"))
