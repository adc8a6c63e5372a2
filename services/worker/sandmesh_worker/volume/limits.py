"""The volume's sizes and bounds."""

MIB = 1 << 20
GIB = 1 << 30

# Also the sector size, so that direct I/O works on any disk.
BLOCK_BYTES = 4096

# XFS grows by adding allocation groups of the size that it was made with, and slows down with
# many thousands of them. Each keeps 0.7% of itself for metadata, so a small host gets small ones.
GROUPS_TO_FILL_HOST = 256
GROUP_BYTES = (4 * GIB, 64 * GIB)
# The log is this part of a group: from 64 MiB, the least that mkfs.xfs accepts, to 1 GiB.
LOG_DIVISOR = 64

# What a stopped volume keeps free, so that a worker starts and deletes on a host that is full.
STOPPED_SLACK_BYTES = 64 * MIB
# Room is taken from the host in multiples of this, so that a slow writer causes few calls.
PROVIDE_STEP_BYTES = 16 * MIB
# Room is given back in steps of at most this, which bounds how long `provide` waits for the lock.
GIVE_BACK_STEP_BYTES = GIB
# The balloon takes the largest free extents first. This much is kept from it, since new inodes
# need contiguous blocks.
CONTIGUOUS_BYTES = 16 * MIB
# The host's own index of the image shrinks a little when extents merge. A trim takes far more.
SURPLUS_TOLERANCE_BYTES = MIB

# A virus scanner, a `du`, or a new mount namespace may hold the mount for a moment.
RELEASE_SECONDS = 15.0
POLL_SECONDS = 0.02
# Other programs race for the same free loop device.
ATTACH_ATTEMPTS = 100

# A migration looks for a request to stop after each of these.
COPY_STEP_BYTES = 64 * MIB
PROGRESS_SECONDS = 1.0
