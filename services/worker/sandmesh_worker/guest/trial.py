"""The processes of a restored guest that may yet be thrown away, as a rollback's is at first."""

from sandmesh_worker.guest.processes import Processes
from sandmesh_worker.guest.record import Record


class TrialProcesses(Processes):
    """A copy of a snapshot's records, from which a handshake drops those that the guest lacks.

    No output or outcome is stored or acknowledged, so the agent keeps them for its next handshake.
    """

    def find(self, process_id: str) -> Record | None:
        return None
