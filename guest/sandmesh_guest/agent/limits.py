"""Bounds that keep the agent alive and answering, whatever commands do."""

# Commands may have all memory but this, which is for the agent's buffers and the kernel's.
RESERVED_MEMORY_BYTES = 24 << 20
# Output that the worker has not acknowledged. When a process's share is full, its writes wait.
TOTAL_WINDOW_BYTES = 8 << 20
MIN_WINDOW_BYTES = 32 << 10
MAX_WINDOW_BYTES = 512 << 10
# What a piece of output costs beyond its bytes, so that tiny pieces fill a window too.
CHUNK_OVERHEAD_BYTES = 512
# More than a terminal buffers. It ends the last read of one that a child still writes to.
TERMINAL_BUFFER_BYTES = 256 << 10

# A task costs about this much memory. A fork bomb then runs out of tasks first, and the
# commands beside it live.
MEMORY_PER_TASK_BYTES = 512 << 10
# Tasks that one command cannot take, so that another can still start.
RESERVED_TASKS = 128
OPEN_FILES = (65536, 1048576)

# How far back a repeated start, write or signal is recognised.
REMEMBERED_STARTS = 10_000
REMEMBERED_KEYS = 1024
REMEMBERED_FILE_CHANGES = 8192
# Writes that callers gave up on stay queued for a process that is not reading.
MAX_QUEUED_INPUTS = 16
# A killed tree gets this long to vanish before its outcome is reported anyway.
KILL_GRACE_SECONDS = 10.0
# Emptied cgroups are used again: making one is slow under emulation.
SPARE_CGROUPS = 8

# Shells and contexts. Each is a process, with a cgroup.
MAX_REPLS = 32
# Importing ipykernel takes tens of seconds under emulation.
REPL_START_SECONDS = 180
# A call that has timed out or is killed gets this long to stop, before its interpreter is killed.
INTERRUPT_GRACE_SECONDS = 10.0
# It is interrupted again after the first of these, or the second if it is not to tidy up.
INTERRUPT_PATIENCE_SECONDS = 2.5
INTERRUPT_EVERY_SECONDS = 0.1
# Of the stderr of an interpreter that does not start.
COMPLAINT_BYTES = 1000

# Folders that are watched for a runc, and for a Java that is being unpacked.
WATCHED_FOLDERS = 16

# How often a disk that is being written is trimmed. Each check wakes an idle guest.
TRIM_SECONDS = 10
# The longest that writes wait for a worker to stop the vCPUs, after a flush that freezes.
FREEZE_SECONDS = 10
# A shorter run of free blocks stays with the host: each hole is one more extent to clone.
MIN_DISCARD_BYTES = 256 << 10
