"""The drivers' limits and timeouts."""

MIB = 1 << 20

# The guest chooses how much it prints, so it must choose neither our memory nor our CPU time.
CONSOLE_TAIL_BYTES = 16 << 10
CONSOLE_READ_BYTES = 64 << 10
CONSOLE_READ_INTERVAL_SECONDS = 0.05
# A reason is stored and shown in one line, and may quote the guest.
MAX_REASON_CHARACTERS = 300

# A VMM that its guest has taken over chooses what it answers and writes.
MAX_REPLY_BYTES = 64 << 10
MAX_DEVICE_STATE_BYTES = 16 * MIB

# Generous, because a loaded or emulated host is slow, and only a stuck VMM should meet them.
CALL_SECONDS = 60.0
SAVE_SECONDS = 600.0
EXIT_SECONDS = 60.0
AGENT_CONNECT_SECONDS = 5.0
PROBE_SECONDS = 60.0
# Nothing signals that a socket listens or that a cgroup has emptied.
POLL_SECONDS = 0.002

# What a VMM may use beyond its guest's share: device emulation, page tables and I/O threads.
OVERHEAD_MEMORY_MIB = 256
OVERHEAD_MEMORY_DIVISOR = 64
OVERHEAD_CPUS = 0.5
OVERHEAD_THREADS = 128
# QEMU's default is 1 GiB for each VM.
TRANSLATION_CACHE_MIB = 64

# Memory is saved in whole chunks: single pages would leave an image in thousands of extents, and
# each costs time in every flush, clone and read.
MEMORY_CHUNK_BYTES = 64 << 10
# Bounds the memory that a save needs.
COPY_BYTES = MIB
SCAN_BYTES = 256 * MIB
# The disk begins on this much while the rest is copied, which shortens the flush that follows.
WRITE_BEHIND_BYTES = 16 * MIB

# A release is about 10 MiB; a server must not be able to fill the disk.
MAX_RELEASE_BYTES = 128 * MIB
# Another worker may have uploaded a VMM. QEMU, the largest, is under 100 MiB.
MAX_VMM_FILE_BYTES = 1024 * MIB
DOWNLOAD_STALL_SECONDS = 30.0
# A boot that has lost its timer is begun again. The guest says so, and could say it for ever.
MAX_BOOT_RESETS = 2
