"""Bounds on what a model or a guest can make the server keep, send or wait for."""

DEFAULT_SANDBOXES = 8
# About 4,000 tokens of ordinary text.
DEFAULT_OUTPUT_BYTES = 16 << 10
# Enough for a few whole characters in each half.
MIN_OUTPUT_BYTES = 64
MAX_OUTPUT_BYTES = 1 << 20
MAX_WRITE_CHARACTERS = 4 << 20
DEFAULT_COMMAND_SECONDS = 60
DEFAULT_MAX_COMMAND_SECONDS = 600
# A server that is killed outright cannot delete its sandboxes.
DEFAULT_TTL_SECONDS = 24 * 3600

# The guest enforces a command's timeout, and root in the guest can keep it from doing so.
TIMEOUT_GRACE_SECONDS = 15
# For all of a call but its command. The first create of a shape boots a guest.
CALL_SECONDS = 300
CLEAN_UP_SECONDS = 30
# An error may quote the guest, and the guest chooses the names that it is denied.
MAX_ERROR_CHARACTERS = 1000
MAX_DENIED_HOSTS = 8
