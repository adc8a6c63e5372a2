"""Bounds on what a guest can make its worker keep, do or wait for."""

import math
from enum import Enum, auto
from typing import NamedTuple

# Output that is kept. Past either bound the oldest bytes go, and a late reader is told the gap.
MAX_PROCESS_OUTPUT_BYTES = 64 << 20
MAX_SANDBOX_OUTPUT_BYTES = 256 << 20
# Output is dropped a file at a time, and a seek reads through at most one.
SEGMENT_BYTES = 512 << 10
# One step of a reader that is behind. Each service on the way pays by the message, not the byte;
# and a step holds the event loop, which a guest could prolong by writing a byte at a time.
READ_STEP_BYTES = 256 << 10
READ_STEP_ENTRIES = 4096
# Records live in memory, and hold each command's arguments. The oldest ended ones go first.
MAX_KEPT_PROCESSES = 1000
MAX_KEPT_RECORD_BYTES = 8 << 20
# An evicted record leaves a tombstone of 20 bytes on disk, for as long as a request id is honoured.
TOMBSTONE_SECONDS = 24 * 3600
TOMBSTONE_SLACK_SECONDS = 3600
MAX_TOMBSTONES = 2_000_000
# Each costs the agent descriptors, a cgroup and a window of output.
MAX_RUNNING_PROCESSES = 256
# A page of processes must fit in one gRPC message.
MAX_PAGE_BYTES = 2 << 20

# A command with its environment must fit in one frame, however it is escaped.
MAX_REQUEST_BYTES = 1536 << 10
# In each lane of callers. An unanswered request is kept, to be sent again after a reset.
MAX_PENDING_REQUESTS = 512
# Beyond the socket's own buffer, this is the most data of byte streams that a request waits for.
MAX_BULK_AHEAD_BYTES = 64 << 10
# A guest that stops reading must not grow our buffer; its channel is reset instead.
MAX_UNSENT_BYTES = 32 << 20
# More than every window of output in flight. Past it, these are no old conversation's bytes.
MAX_STALE_BYTES = 64 << 20
# One event loop serves every sandbox. A guest that sends faster is read more slowly.
MAX_FRAMES_PER_SECOND = 5000
MAX_BYTES_PER_SECOND = 256 << 20
# A guest's text ends up in errors and records. A path is the longest that is of use.
MAX_GUEST_TEXT = 4096
# What became of a shell or a kernel.
MAX_OUTCOME_TEXT = 500
# Of a failed command's output, in its error.
ERROR_TAIL_BYTES = 600
# A guest must take each piece of input within the time of one call.
INPUT_PIECE_BYTES = 256 << 10

# Proxies drop a stream that is quiet for a minute or so.
HEARTBEAT_SECONDS = 10.0
# These count only time in which the VM should be running. Emulation on a busy host is slow.
PING_AFTER_SECONDS = 20
RECONNECT_AFTER_SECONDS = 30
LOST_AFTER_SECONDS = 60
BOOT_SECONDS = 180
CALL_SECONDS = 60.0
FLUSH_SECONDS = 120.0
# How long a start or resume waits for a guest that talks, but has yet to set its clock or identity.
DEFER_AFTER_SECONDS = 30.0
# How soon output that the host's disk refused is asked for again.
DISK_RETRY_SECONDS = 1.0


class Lane(Enum):
    """A kind of request, with its own queue and window. The earlier kinds are sent first."""

    # The worker's own: `Prepare`, `SetClock`, `Flush` and `Ping`. It makes few, and none queues.
    WORKER = auto()
    KILL = auto()
    # With resizes, and changes to shells and contexts.
    SIGNAL = auto()
    INPUT = auto()
    START = auto()


# Requests that the agent may not have read yet, and that the worker's own can therefore wait for.
# A start can take seconds in a busy guest; the second only keeps the agent from idling.
WINDOWS = {Lane.WORKER: math.inf, Lane.KILL: 4, Lane.SIGNAL: 8, Lane.INPUT: 4, Lane.START: 2}


class StreamBounds(NamedTuple):
    """How many streams of one kind a sandbox may have open, and the window of each."""

    name: str
    most: int
    window_bytes: int


# Each side buffers at most a window for each stream, and the agent has little memory of its own.
STREAMS = {
    # Each is also a process in the guest.
    "file": StreamBounds("file transfers and watches", 32, 256 << 10),
    "dial": StreamBounds("connections to its ports", 128, 128 << 10),
}
