"""The providers' defaults and bounds."""

# Docker limits nothing by default, so tasks that state no size expect more than `base` has.
DEFAULT_MEMORY_MIB = 2048
DEFAULT_DISK_MIB = 10240
SIDECAR_MEMORY_MIB = 512
# What Docker's daemons and the images take, beyond what the services are promised.
DOCKER_MEMORY_MIB = 512
DOCKER_DISK_MIB = 10240
# The smallest VM.
MIN_MEMORY_MIB = 128

# Long enough to outlast a harness that stalls, or a controller that restarts.
DEFAULT_EXPIRY_SECONDS = 600
RENEWALS_PER_EXPIRY = 10
# A started project takes disk, so it goes when no sample has used it for this long.
UNUSED_PARENT_SECONDS = 300
# Pulled images take disk too, and their tags move.
IMAGES_SNAPSHOT_SECONDS = 24 * 3600

# A full deployment has room again when a sample ends, which may take this long.
CAPACITY_SECONDS = 1800
CAPACITY_RETRY_SECONDS = 5
# A project may run 16 builds, and a sandbox may have 32 open operations.
BUILDS_AT_ONCE = 8
FORKS_AT_ONCE = 16
# The server's own limit for a template's build.
BUILD_SECONDS = 3600
# A health check has its own retries. This ends one that never reports.
START_SECONDS = 1800
HEALTH_POLL_SECONDS = 1
# For a step that only moves a file, or asks Docker something.
STEP_SECONDS = 600
# What Docker may take to start and end a command, beyond that command's own timeout.
DOCKER_EXEC_SECONDS = 60
# Enough of a failed step's output to show its cause.
ERROR_TAIL_BYTES = 4000

# A longer command goes in a file, since a request takes no argument of 128 KiB, nor over 4,096.
MAX_DIRECT_ARGV_BYTES = 100 << 10
MAX_DIRECT_ARGUMENTS = 4000

# YAML's aliases let a small file stand for a huge or endless one.
MAX_COMPOSE_VALUES = 100_000
# Of `include` and `extends`, which can form a cycle.
MAX_COMPOSE_DEPTH = 16
