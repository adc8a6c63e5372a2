"""The bounds and defaults of the E2B API."""

# Clients turn features on by the version of the agent that they believe they speak to.
AGENT_VERSION = "0.6.4"
DEFAULT_TIMEOUT_SECONDS = 300
DEFAULT_PAGE_SIZE = 100

# A token that is about to expire is replaced before a call, and not refused during it.
TOKEN_MARGIN_SECONDS = 10.0
# Anyone can send a signed URL, and one that names no sandbox costs the controller a search.
SEARCHES_PER_SECOND = 10.0
# The share of the time that a gateway lets searches for wrong signatures take.
FAILED_SEARCH_SHARE = 0.2
# The wait after a search whose client hung up, since the controller goes on with it.
ABANDONED_SEARCH_SECONDS = 1.0
# Once a request has been admitted, its later calls wait this long for a limit, or for a service
# that is restarting. E2B clients would not repeat them.
RETRY_SECONDS = 20.0
BACKOFF_SECONDS = (0.01, 1.0)
# A cell whose client has hung up is interrupted if it starts within this time, as after a wake.
ABANDONED_CELL_SECONDS = 60.0
# Each mutation waits this long for its operation, which mostly saves a second call.
OPERATION_WAIT_SECONDS = 10
# The time between the two measurements from which CPU use is reckoned.
CPU_SAMPLE_SECONDS = 0.25
# Clients send whole seconds, so `end=now` arrives as a time just past.
METRICS_SLACK_SECONDS = 5
# Each id of a batch is a native call. This is E2B's limit too.
MAX_METRICS_BATCH = 100
# Several samples long. A sandbox with none in this time is left out of a batch.
RECENT_METRICS_SECONDS = 15
# As on E2B, a sandbox that use has woken runs for at least this long.
MIN_AUTO_RESUME_SECONDS = 300
# Each lost attempt to replace a sandbox's header rules is another change's success.
MAX_EDIT_ATTEMPTS = 8

# E2B waits for every descendant that holds a command's output. Here a silent one is given up on.
OUTPUT_GRACE_SECONDS = 5
# As on E2B, a client can still connect to a command for this long after its end.
ENDED_COMMAND_SECONDS = 30

# Enough for a command with the most arguments and variables that the native API takes.
MAX_BODY_VALUES = 5000
# One chunk of an upload or of a command's input, well within a native request.
CHUNK_BYTES = 512 << 10
# A listing is one answer in memory, and the guest chooses how long it goes on.
MAX_LISTING_BYTES = 16 << 20
MAX_LISTING_CALLS = 2000
MAX_UPLOADED_FILES = 1000
MAX_OTHER_FIELDS = 100
MAX_PART_HEADER_BYTES = 16 << 10
# Taking one allowed address out of a denied range can leave 32 ranges.
MAX_NETWORK_ENTRIES = 256

# A step is up to four instructions of a Dockerfile, which may have 2,000.
MAX_BUILD_STEPS = 490
# What programs for E2B are written for.
DEFAULT_BUILD_MEMORY_MIB = 1024
DEFAULT_READY_SLEEP_SECONDS = 20
# The native default, which `min_free_disk_mb` never lowers, and what a filesystem leaves of a disk.
LEAST_BUILD_DISK_MIB = 4096
FREE_DISK_SHARE = 0.9
# The most that the native API allows. One try of the ready command gets half of it.
READY_SECONDS = 240
MAX_READY_SLEEP_SECONDS = 110
UPLOAD_PIECE_BYTES = 2 << 20
# A longer line of a build's log is several entries, and a poll gets a page of them.
MAX_LOG_ENTRY_BYTES = 4096
MAX_LOG_ENTRIES = 2000
MAX_LOG_PAGE_BYTES = 512 << 10
MAX_FOLLOWED_LOGS = 4096
