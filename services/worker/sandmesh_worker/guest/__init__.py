"""The worker's side of a guest: `AgentClient` calls its agent, and `Processes` keeps the output."""

from sandmesh_worker.guest.agent import AgentClient, Identity
from sandmesh_worker.guest.faults import GuestFault
from sandmesh_worker.guest.processes import Processes
from sandmesh_worker.guest.streams import Stream

__all__ = ["AgentClient", "GuestFault", "Identity", "Processes", "Stream"]
