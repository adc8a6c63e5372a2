"""`sandmesh service`: installs a stack's systemd unit, and has `up` and `down` go through it."""

import contextlib

from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.settings import PREFIX, Settings, load_settings
from sandmesh_local.assets import prepare_assets
from sandmesh_local.commands import service_run
from sandmesh_local.commands.down import down, is_present
from sandmesh_local.commands.up import check_host, report
from sandmesh_local.host import requirements
from sandmesh_local.stack import systemd, unit
from sandmesh_local.stack.layout import command_lock, frozen_settings, locate_stack
from sandmesh_local.terminal import say, show


def act(action: str) -> None:
    match action:
        case "install":
            install(load_settings())
        case "uninstall":
            uninstall(locate_stack())
        case "show":
            print(unit.unit_text(load_settings()), end="")
        case "run":
            service_run.run()


def install(settings: Settings) -> None:
    """Writes, enables and starts the unit. It takes over a running stack, whose VMs go on."""
    requirements.require(requirements.check_root("service install"))
    if not systemd.is_running():
        raise StartupError(
            "systemd is not this machine's init; have yours run `sandmesh up --foreground`"
        )
    name, path = unit.unit_name(settings), unit.unit_path(settings)
    if path.exists() and not unit.installed_unit(settings):
        raise StartupError(f"{path} is not one that Sandmesh wrote; stop and remove it first")
    variables = unit.unit_variables(settings)
    text, variables_text = unit.unit_text(settings), unit.variables_text(variables)
    check_host(settings)
    with command_lock(settings):
        prepare_assets(settings)
    running = frozen_settings(settings) or settings
    if changed := [setting for setting, value in settings if getattr(running, setting) != value]:
        say(f"These settings differ from the running stack's, and change: {', '.join(changed)}")
    if unit.installed_unit(settings):
        stop(settings, force=False)
    unit.variables_path(settings).parent.mkdir(exist_ok=True)
    write_atomically(unit.variables_path(settings), variables_text.encode())
    write_atomically(path, text.encode(), mode=0o644)
    systemd.systemctl("daemon-reload")
    systemd.systemctl("enable", name)
    kept = ", ".join(variable for variable in variables if variable.startswith(PREFIX))
    show(f"Installed and enabled {path}" + (f", with {kept}." if kept else "."))
    start(settings)


def uninstall(settings: Settings) -> None:
    """Stops the stack, and removes its unit. The home stays."""
    requirements.require(requirements.check_root("service uninstall"))
    if not unit.installed_unit(settings):
        show(f"No service is installed for {settings.home}.")
        return
    stop(settings, force=False)
    systemd.systemctl("disable", unit.unit_name(settings))
    unit.unit_path(settings).unlink()
    unit.variables_path(settings).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        unit.variables_path(settings).parent.rmdir()
    if systemd.is_running():
        systemd.systemctl("daemon-reload")
    show(f"Removed {unit.unit_path(settings)}.")


def is_managed(settings: Settings) -> bool:
    """Whether the stack is systemd's to start and stop."""
    return systemd.is_running() and unit.installed_unit(settings) is not None


def start(settings: Settings) -> None:
    """`up` through the unit. Only there is a stack stopped in good order at a reboot."""
    requirements.require(requirements.check_root("up"))
    name = unit.unit_name(settings)
    if not unit.runs_this_installation(settings):
        raise StartupError(
            f"{name} runs another installation of Sandmesh; run `sandmesh service install` to"
            " have it run this one"
        )
    if not is_present(settings):
        say(f"Starting {name}")
    try:
        systemd.systemctl("start", name)
    except StartupError as error:
        raise StartupError(
            systemd.status_text(name) or str(error),
            f"{name} keeps trying until `sandmesh down`; see `journalctl -u {name}`",
        ) from None
    report(settings)


def stop(settings: Settings, *, force: bool) -> None:
    """`down`, after which the unit is inactive, even one that was about to try again."""
    down(settings, force=force)
    if is_managed(settings):
        systemd.systemctl("stop", unit.unit_name(settings))
