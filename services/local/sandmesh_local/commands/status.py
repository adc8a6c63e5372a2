"""`sandmesh status`. It needs no privilege and calls no service."""

import json
from typing import Any

from sandmesh_common.settings import Settings
from sandmesh_local.stack import processes
from sandmesh_local.stack.processes import SERVICES, SUPERVISOR
from sandmesh_local.stack.state import DriverChoice, ProcessState, read_driver, read_state
from sandmesh_local.stack.unit import installed_unit, unit_name
from sandmesh_local.terminal import show

# As `systemctl status` does.
EXIT_DOWN = 3
EXIT_DEGRADED = 1
_EXIT_STATUS = {"up": 0, "degraded": EXIT_DEGRADED, "down": EXIT_DOWN}


def status(settings: Settings, *, as_json: bool) -> int:
    """Prints the stack's state, and returns the exit status for it."""
    report = _gather(settings)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return _EXIT_STATUS[report["state"]]


def describe_driver(driver: DriverChoice) -> str:
    return f"{driver.name} {driver.version}, {driver.isolation}: {driver.reason}"


def _gather(settings: Settings) -> dict[str, Any]:
    state = read_state(settings)
    supervisor = processes.find(settings, SUPERVISOR)
    recorded = {service.name: service for service in state.services} if state else {}
    services = []
    for name in SERVICES:
        record = recorded.get(name, ProcessState(name=name))
        process = processes.find(settings, name)
        # Without a supervisor, nobody is checking.
        healthy = bool(supervisor and process and record.healthy and record.pid == process.pid)
        services.append(
            {
                "name": name,
                "pid": process.pid if process else None,
                "healthy": healthy,
                "restarts": record.restarts,
                "problem": record.problem,
            }
        )
    if all(service["healthy"] for service in services):
        summary = "up"
    elif supervisor or settings.run_dir.exists():
        summary = "degraded"
    else:
        summary = "down"
    driver = read_driver(settings)
    return {
        "state": summary,
        "home": str(settings.home),
        "url": state.url if state else None,
        "data_url": state.data_url if state else None,
        "driver": driver.model_dump() if driver else None,
        "unit": unit_name(settings) if installed_unit(settings) else None,
        "supervisor_pid": supervisor.pid if supervisor else None,
        "services": services,
    }


def _print(report: dict[str, Any]) -> None:
    if report["state"] == "down":
        show(f"Sandmesh is down (home {report['home']}). Start it with `sudo sandmesh up`.")
        return
    show(f"Sandmesh is {report['state']} (home {report['home']}).")
    if report["url"]:
        show(f"  API      {report['url']}")
        show(f"  Data     {report['data_url']}")
    if report["driver"]:
        show(f"  Driver   {describe_driver(DriverChoice(**report['driver']))}")
    if report["unit"]:
        show(f"  Unit     {report['unit']}")
    show("")
    show(f"{'SERVICE':<12}{'PID':<9}{'RESTARTS':<10}HEALTH")
    for service in report["services"]:
        health = _health(service, supervised=bool(report["supervisor_pid"]))
        show(f"{service['name']:<12}{service['pid'] or '-':<9}{service['restarts']:<10}{health}")
    if not report["supervisor_pid"]:
        show("")
        show("The supervisor is not running. `sudo sandmesh up` starts one and keeps what runs.")


def _health(service: dict[str, Any], *, supervised: bool) -> str:
    if service["healthy"]:
        return "healthy"
    while_running = "not ready" if supervised else "unknown"
    health = while_running if service["pid"] else "stopped"
    return f"{health}; last time: {service['problem']}" if service["problem"] else health
