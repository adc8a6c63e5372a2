"""What the worker and the comparing program agree on, and the bounds of an answer."""

import struct

PORT = 1
LENGTH = struct.Struct(">I")
BLOCK_BYTES = 4096

# Together, far below the largest answer of the API.
MAX_PATH_BYTES_IN_ALL = 4 << 20
MAX_DIFF_BYTES_IN_ALL = 4 << 20
# A larger file is seldom a person's text.
MAX_DIFFED_FILE_BYTES = 1 << 20
# Matching lines can take cubic time. Past either of these, a diff is correct but longer.
MATCH_SECONDS = 3.0
MATCH_SECONDS_IN_ALL = 30.0
# Each level holds four descriptors. No path that a system call takes is deeper.
MAX_DEPTH = 2048
