from sandmesh_worker.storage import log_files


async def copy_logs(processes, target):
    """Copies a sandbox's logs as a fork does: into a snapshot, and out of it."""
    await processes.export(saved := target.with_suffix(".saved"))
    log_files.restore(saved, target)
