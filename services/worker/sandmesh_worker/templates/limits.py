"""Bounds on what a build can make its worker keep, do or wait for."""

# Each file of an image is an inode on the host for a while.
MAX_IMAGE_FILES = 2_000_000
# Those of a build context are listed in the worker's memory.
MAX_CONTEXT_FILES = 250_000
MAX_CONTEXT_NAME_BYTES = 64 << 20
# Docker's own limit.
MAX_IMAGE_LAYERS = 128
# Manifests, configurations and long names are read whole.
MAX_METADATA_BYTES = 4 << 20
MAX_TAR_HEADER_BYTES = 16 << 10
MAX_DECOMPRESSOR_BYTES = 128 << 20
# Trees are walked by recursion.
MAX_PATH_DEPTH = 128
# Linux's own limit.
MAX_LINK_HOPS = 40
# They are in every answer that has the template, and the environment is in every start.
MAX_DEFAULTS_BYTES = 128 << 10
# So is its provenance. In a very long Dockerfile, the later steps are cut shorter.
MAX_RECORDED_STEP_LENGTH = 500
MAX_FULLY_RECORDED_STEPS = 256
BRIEF_STEP_LENGTH = 40
# A template that is built on another adds a filesystem, which every guest mounts.
MAX_DISK_LAYERS = 32
# The guest lists the unused parts of its disk, and each costs the worker 16 bytes and a hole.
MAX_UNUSED_RANGES = 2_000_000

# Past this, steps' output is dropped, and only the build's own lines are added.
MAX_LOG_BYTES = 16 << 20
LOG_PIECE_BYTES = 256 << 10
LOG_WAIT_SECONDS = 2.0
LOG_SECONDS = 7 * 24 * 3600.0
# Debian's tools say nothing for minutes, so the log says this often that they still run.
PROGRESS_SECONDS = 20.0
MAX_KEPT_LOGS = 1000
MAX_SUGGESTED_RULES = 8

# A build that its worker dies in again and again may be the cause.
MAX_ATTEMPTS = 3
DISK_CHECK_BYTES = 32 << 20

# For each run of a confined program. The memory is several times what the most files need.
TOOL_MEMORY_BYTES = 1 << 30
TOOL_SECONDS = 3600.0
# For skopeo and umoci, whose threads' stacks count too.
GO_TOOL_MEMORY_BYTES = 4 << 30
# Of all tools on a host together, since they share a user.
TOOL_THREADS = 4096
TOOL_WATCH_SECONDS = 0.02
TOOL_READ_BYTES = 256 << 10
# A header that fits one block can take three once it is rewritten.
TAR_GROWTH = 3

# A registry chooses how many connections it redirects to, and how slowly they answer.
MAX_REGISTRY_CONNECTIONS = 32
REGISTRY_CONNECT_SECONDS = 15.0
# Of a name's addresses, each of which has a share of that time, but not less than this.
MAX_REGISTRY_ADDRESSES = 16
ADDRESS_CONNECT_SECONDS = 3.0
# For a manifest's HEAD with its token. After that, skopeo asks with GET.
HEAD_SECONDS = 30.0
MAX_HEAD_RESPONSE_BYTES = 128 << 10
REGISTRY_SILENCE_SECONDS = 300.0
# As long as the longest build, since the link may be slow.
PULL_SECONDS = 12 * 3600.0
