"""Bounds on what a model or a guest can make the server keep, send or wait for."""

DEFAULT_SANDBOXES = 8
# Each may hold as much disk as its sandbox has memory and files.
DEFAULT_CHECKPOINTS = 16
# About 4,000 tokens of ordinary text.
DEFAULT_OUTPUT_BYTES = 16 << 10
# Enough for a few whole characters in each half.
MIN_OUTPUT_BYTES = 64
MAX_OUTPUT_BYTES = 1 << 20
MAX_WRITE_CHARACTERS = 4 << 20
# An edit holds the whole file, a few times over.
MAX_EDIT_BYTES = 4 << 20
DEFAULT_COMMAND_SECONDS = 60
DEFAULT_MAX_COMMAND_SECONDS = 600
# A server that is killed outright cannot delete its sandboxes and checkpoints.
DEFAULT_TTL_SECONDS = 24 * 3600

# Before the 60 seconds at which the TypeScript SDK's clients give up.
DEFAULT_ANSWER_SECONDS = 50
PROGRESS_SECONDS = 5
MAX_RUNNING_CALLS = 64
# Ended ones, each with its answer and images.
KEPT_CALLS = 32
KEPT_UNANSWERED_CALLS = 2 * MAX_RUNNING_CALLS
# Of a command in a list of calls, a line of progress, or what a checkpoint is for.
MAX_SUMMARY_CHARACTERS = 200

# Of one cell. An image costs a model about as much as a page of text.
MAX_RESULTS = 20
MAX_IMAGES = 4
MAX_IMAGE_BYTES = 1 << 20
# A side. Checking an image inflates it, to at most 8 bytes a pixel.
MAX_IMAGE_PIXELS = 4096
# Roughly what an entry's other fields take of an answer, besides its name.
ENTRY_BYTES = 50
# More than an answer of the usual size can list.
MAX_CHANGES = 1000

# The guest enforces a command's timeout, and root in the guest can keep it from doing so.
TIMEOUT_GRACE_SECONDS = 15
# For all of a call but its command. The first create of a shape boots a guest.
CALL_SECONDS = 300
CLEAN_UP_SECONDS = 30
# An error may quote the guest, and the guest chooses the names that it is denied.
MAX_ERROR_CHARACTERS = 1000
MAX_DENIED_HOSTS = 8
