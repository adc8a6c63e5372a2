"""Every command, with the module that has it and one line about it."""

SERVER = "sandmesh_local.cli"
BENCH = "sandmesh_bench.cli"
VERIFY = "sandmesh_checks.verify.cli"
# Modules outside the client. Each has a `main`, which reads its own options.
STANDALONE = (SERVER, BENCH, VERIFY)

SECTIONS = {
    "Run commands": {
        "run": ("launching", "Run a command in a new sandbox, then delete the sandbox."),
        "exec": ("processes", "Run a command in a sandbox."),
        "shell": ("processes", "Open a shell in a sandbox, or run a command in one that lasts."),
        "shells": ("cells", "List and end the shells that last."),
        "run-code": ("cells", "Run a Python, bash or JavaScript cell in a sandbox."),
        "context": ("cells", "Manage the kernels that keep cells' variables."),
        "cp": ("copying", "Copy files and directories into or out of a sandbox."),
        "diff": ("changes", "List the files that a sandbox has changed, or print a patch."),
        "ps": ("processes", "List a sandbox's commands."),
        "logs": ("processes", "Print a command's output."),
        "kill": ("processes", "End a command and its descendants, or signal it."),
        "mcp": ("mcp", "Offer sandboxes to a model, as an MCP server on stdio."),
    },
    "Manage sandboxes": {
        "create": ("launching", "Create a sandbox and print its id."),
        "console": ("console", "Print a one-use link that logs in to the web console."),
        "ls": ("sandboxes", "List sandboxes."),
        "inspect": ("sandboxes", "Print all that is known of a sandbox, as JSON."),
        "pause": ("sandboxes", "Stop sandboxes, keeping their memory resident."),
        "suspend": ("sandboxes", "Store sandboxes on disk and release their VMs."),
        "wake": ("sandboxes", "Run paused or suspended sandboxes again."),
        "restart": ("sandboxes", "Cold-boot sandboxes' disks, and change their size."),
        "rollback": ("sandboxes", "Return a sandbox to a snapshot's memory and files."),
        "fork": ("sandboxes", "Copy a sandbox with its memory and running commands."),
        "update": ("sandboxes", "Change a sandbox's alias, labels or timers."),
        "rm": ("sandboxes", "Delete sandboxes, by name or by label."),
        "stats": ("monitoring", "Show CPU, memory and disk use."),
        "report": ("reports", "Print what a sandbox ran, reached and used, also once deleted."),
        "reports": ("reports", "List and purge sandboxes' reports."),
        "usage": ("reports", "Total CPU, memory and running time, by project or label."),
        "events": ("monitoring", "Follow sandboxes' changes of state."),
        "snapshot": ("snapshots", "Create, list and delete snapshots."),
        "template": ("templates", "Build, list and delete templates."),
    },
    "Reach a server in a sandbox": {
        "preview": ("ports", "Print a URL at which a browser can open a sandbox's port."),
        "port-forward": ("ports", "Pass local TCP connections to a sandbox's ports."),
    },
    "Control the network": {
        "egress": ("network", "See and change what a sandbox may reach."),
        "policy": ("network", "Manage named network policies."),
        "secret": ("secrets", "Manage credentials that the proxy adds to requests."),
    },
    "Administer": {
        "login": ("accounts", "Log in as a user."),
        "logout": ("accounts", "Revoke and forget the login."),
        "whoami": ("accounts", "Show the project, the caller and its scopes."),
        "project": ("accounts", "Manage projects."),
        "user": ("accounts", "Manage the project's users."),
        "key": ("accounts", "Manage the project's API keys."),
        "audit": ("audit", "Print who called what."),
        "quota": ("quotas", "Show or set a project's limits."),
        "worker": ("workers", "List, cordon, drain and remove workers."),
        "df": ("disks", "Show what is free on each worker's disk, and what uses it."),
        "prune": ("disks", "Drop the workers' caches, to free disk."),
        "vmm": ("vmms", "List the VMM versions in use, and retire old ones."),
    },
    "This machine": {
        "up": (SERVER, "Start Sandmesh here. Needs root."),
        "down": (SERVER, "Suspend what runs, and stop Sandmesh."),
        "status": (SERVER, "Show the services and their health."),
        "service": (SERVER, "Have systemd run Sandmesh, so that sandboxes outlive a reboot."),
        "doctor": (SERVER, "Check this machine, and say how to fix each problem."),
        "verify": (VERIFY, "Check the isolation of this machine, or of a deployment."),
        "bench": (BENCH, "Time Sandmesh beside the bare VM driver. Needs root."),
        "env": ("accounts", "Print `export` lines for the local stack."),
    },
    "Run a fleet": {
        "serve": (SERVER, "Run one service in the foreground."),
        "pki": (SERVER, "Make, renew and rotate the services' certificates."),
        "migrate": (SERVER, "Bring the database to this release's schema."),
        "bootstrap": (SERVER, "Make the first admin and API key, unless they exist."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
ALIASES = {"list": "ls", "delete": "rm", "resume": "wake", "unpause": "wake", "workers": "worker"}


def help_text() -> str:
    lines = ["Usage: sandmesh COMMAND [OPTIONS]", "", "Run untrusted code in microVMs you host."]
    for title, section in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {name:<14}{what}" for name, (_, what) in section.items())]
    lines += ["", "`sandmesh COMMAND --help` says more; `sandmesh --version` prints the version."]
    return "\n".join(lines)


def no_such_command(name: str) -> str:
    """Returns the error message for an unknown command, with the closest known one."""
    import difflib

    from sandmesh.cli import hints

    if advice := hints.COMMANDS.get(name.lower()):
        return f"no such command {name!r}; {advice}"
    close = difflib.get_close_matches(name.lower(), COMMANDS, n=1)
    advice = f"did you mean `{close[0]}`?" if close else "see `sandmesh --help`"
    return f"no such command {name!r}; {advice}"
