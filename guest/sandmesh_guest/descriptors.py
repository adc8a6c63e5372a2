"""What the agent holds open, so that root reaches it as `/proc/1/fd/<number>`.

Template builds use them, since an image may have no tools of its own.
"""

# The agent's disk, which has a static `busybox`.
AGENT_FOLDER = 1000
# The writable disk's own filesystem, under the overlay.
WRITABLE_FOLDER = 1001
# Its block device.
WRITABLE_DISK = 1002

AGENT_PATH = f"/proc/1/fd/{AGENT_FOLDER}"
WRITABLE_PATH = f"/proc/1/fd/{WRITABLE_FOLDER}"
# Mozilla's, for an image that has none.
PUBLIC_ROOTS = f"{AGENT_PATH}/roots.pem"
