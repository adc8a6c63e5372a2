"""The Sandmesh client: run untrusted code in microVMs that you host.

Names load on first use, since services and the command line's help import this package too.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandmesh._async.client import AsyncClient
    from sandmesh._async.files import AsyncFiles
    from sandmesh._async.open_files import AsyncFileReader, AsyncFileWriter, AsyncWatch
    from sandmesh._async.ports import AsyncPortConnection
    from sandmesh._async.process import AsyncProcess
    from sandmesh._async.sandbox import AsyncSandbox
    from sandmesh._async.shell import AsyncShell
    from sandmesh._file_records import FileChange, FileInfo, Transfer
    from sandmesh._sync.client import Client
    from sandmesh._sync.files import Files
    from sandmesh._sync.open_files import FileReader, FileWriter, Watch
    from sandmesh._sync.ports import PortConnection
    from sandmesh._sync.process import Process
    from sandmesh._sync.sandbox import Sandbox
    from sandmesh._sync.shell import Shell
    from sandmesh.errors import (
        AuthenticationError,
        CapacityError,
        ConfigurationError,
        ConflictError,
        DeadlineExceededError,
        InvalidArgumentError,
        NotFoundError,
        PermissionDeniedError,
        ProcessStartError,
        SandmeshError,
        StateError,
        UnavailableError,
    )
    from sandmesh.records import (
        AccessToken,
        ApiKey,
        AuditEntry,
        Build,
        BuildStep,
        Capacity,
        CellError,
        CellResult,
        Change,
        Changes,
        Chunk,
        Context,
        CumulativeUsage,
        DiskUse,
        EgressLog,
        EgressLogEntry,
        Event,
        Execution,
        Failure,
        ForkChild,
        HealthCheck,
        Identity,
        InlineSecret,
        Lifecycle,
        NetworkPolicy,
        OidcProvider,
        Operation,
        Outcome,
        Policy,
        Preview,
        ProcessInfo,
        Project,
        Provenance,
        Pruned,
        Quota,
        QuotaAmounts,
        RateLimits,
        ReportedCommand,
        Resources,
        Result,
        Rule,
        SandboxDiskUse,
        SandboxInfo,
        SandboxReport,
        Secret,
        SecretAttachment,
        ShellInfo,
        Snapshot,
        StartCommand,
        Template,
        TemplateRestriction,
        Terminal,
        Usage,
        UsageSample,
        UsageTotal,
        User,
        Vmm,
        VmmDependent,
        VmmRetirement,
        Worker,
        WorkerDisk,
    )

__all__ = [
    "AccessToken",
    "ApiKey",
    "AsyncClient",
    "AsyncFileReader",
    "AsyncFileWriter",
    "AsyncFiles",
    "AsyncPortConnection",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncShell",
    "AsyncWatch",
    "AuditEntry",
    "AuthenticationError",
    "Build",
    "BuildStep",
    "Capacity",
    "CapacityError",
    "CellError",
    "CellResult",
    "Change",
    "Changes",
    "Chunk",
    "Client",
    "ConfigurationError",
    "ConflictError",
    "Context",
    "CumulativeUsage",
    "DeadlineExceededError",
    "DiskUse",
    "EgressLog",
    "EgressLogEntry",
    "Event",
    "Execution",
    "Failure",
    "FileChange",
    "FileInfo",
    "FileReader",
    "FileWriter",
    "Files",
    "ForkChild",
    "HealthCheck",
    "Identity",
    "InlineSecret",
    "InvalidArgumentError",
    "Lifecycle",
    "NetworkPolicy",
    "NotFoundError",
    "OidcProvider",
    "Operation",
    "Outcome",
    "PermissionDeniedError",
    "Policy",
    "PortConnection",
    "Preview",
    "Process",
    "ProcessInfo",
    "ProcessStartError",
    "Project",
    "Provenance",
    "Pruned",
    "Quota",
    "QuotaAmounts",
    "RateLimits",
    "ReportedCommand",
    "Resources",
    "Result",
    "Rule",
    "Sandbox",
    "SandboxDiskUse",
    "SandboxInfo",
    "SandboxReport",
    "SandmeshError",
    "Secret",
    "SecretAttachment",
    "Shell",
    "ShellInfo",
    "Snapshot",
    "StartCommand",
    "StateError",
    "Template",
    "TemplateRestriction",
    "Terminal",
    "Transfer",
    "UnavailableError",
    "Usage",
    "UsageSample",
    "UsageTotal",
    "User",
    "Vmm",
    "VmmDependent",
    "VmmRetirement",
    "Watch",
    "Worker",
    "WorkerDisk",
]

_HANDLES = ("Client", "Files", "Process", "Sandbox", "Shell")
_OPEN_FILES = ("FileReader", "FileWriter", "Watch")
_FILE_RECORDS = ("FileChange", "FileInfo", "Transfer")

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if (handle := name.removeprefix("Async")) in _HANDLES:
            module = f"{'_sync' if handle == name else '_async'}.{handle.lower()}"
        elif handle in _OPEN_FILES:
            module = f"{'_sync' if handle == name else '_async'}.open_files"
        elif name in _FILE_RECORDS:
            module = "_file_records"
        elif handle == "PortConnection":
            module = f"{'_sync' if handle == name else '_async'}.ports"
        else:
            is_raised = name.endswith("Error") and name != "CellError"
            module = "errors" if is_raised else "records"
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return value

    def __dir__():
        return [*__all__, "__version__"]
