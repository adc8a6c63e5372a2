"""Network slots: one namespace and tap for each VM, with the same addresses inside every one."""

from sandmesh_worker.network.slots.layout import (
    GATEWAY_MAC,
    GUEST_ADDRESS,
    GUEST_GATEWAY,
    GUEST_MAC,
    GUEST_PREFIX,
    TAP,
    Slot,
)
from sandmesh_worker.network.slots.pool import Slots, open_slots, remove_all

__all__ = [
    "GATEWAY_MAC",
    "GUEST_ADDRESS",
    "GUEST_GATEWAY",
    "GUEST_MAC",
    "GUEST_PREFIX",
    "TAP",
    "Slot",
    "Slots",
    "open_slots",
    "remove_all",
]
