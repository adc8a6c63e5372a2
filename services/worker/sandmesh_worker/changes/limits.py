"""The bounds of a comparison."""

from sandmesh_worker.storage.assets import Shape

# Of the VM that compares. Its own filesystem holds next to nothing.
SHAPE = Shape(vcpus=1, memory_mib=256, disk_mib=64)
# The size that it knows its writable device by. It fits a template and two of the largest disks.
DEVICE_BYTES = 8 << 40
# Each keeps a core busy. A sandbox has one of these turns at a time.
AT_ONCE = 2
# With the wait for a turn. A guest decides how much there is to compare.
SECONDS = 300.0
# Past this many, neighbouring ranges are joined, which only makes the VM read more.
MAX_RANGES = 200_000
# A guest can make every block an extent of its own, so only this much is mapped at a time.
WINDOW_BYTES = 64 << 20
# Below the largest message between services.
MAX_ANSWER_BYTES = 15 << 20
MAX_FINDING_BYTES = 8 << 20
MAX_NOTE_LENGTH = 500
