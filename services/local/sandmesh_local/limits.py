"""The bounds of `up`, `down` and the supervisor."""

# A home's first start cold-boots a guest, which under emulation and load takes minutes.
START_SECONDS = 600.0
# `down` waits this long for a service that is restarting, which needs no cold boot.
RECOVERY_SECONDS = 60.0
# Longer than the controller's own deadline for a suspend, so that its reason is the one shown.
PARK_SECONDS = 900.0
# From SIGTERM to SIGKILL. A worker first removes its spare VMs and slots.
STOP_SECONDS = 30.0
# Enough to destroy the most VMs that a worker can have.
TEARDOWN_SECONDS = 180.0
# To stop the five services and destroy the VMs, once the sandboxes are suspended.
WHOLE_STOP_SECONDS = 5 * STOP_SECONDS + RECOVERY_SECONDS + TEARDOWN_SECONDS
CALL_SECONDS = 30.0
# A host that is going down signals every process, which may cut short a `down` or its call.
MAX_DOWN_ATTEMPTS = 3
# Between tries, since the database or an address may come late. A try takes seconds of processor.
UNIT_RESTART_SECONDS = 10
# A supervisor that dies at once must not be started in a busy loop.
SUPERVISOR_RESTART_SECONDS = 1.0

# A service that ends this often during one `up` will not start by being tried again.
MAX_START_CRASHES = 3
# A crash loop must not take the processor from the sandboxes.
RESTART_BACKOFF_SECONDS = (0.25, 15.0)
# A service that has been healthy for this long was not in a crash loop.
STABLE_SECONDS = 5.0
HEALTH_INTERVAL_SECONDS = 2.0
# A busy service is slow to answer, but not unhealthy.
HEALTH_TIMEOUT_SECONDS = 10.0
POLL_SECONDS = 0.1
# On a slow host, watching the services must not take the processor that they need to start.
MAX_POLLING_SHARE = 0.02
MAX_POLL_SECONDS = 1.0

# For each log, and for the one older copy of it that is kept.
MAX_LOG_BYTES = 10 << 20
# How far back to look for a service's last message, and how much of it fits in an error.
LOG_TAIL_BYTES = 64 << 10
MAX_MESSAGE_CHARACTERS = 1000

# Of a key or certificate file that a service gets a copy of: more than any service accepts.
MAX_COPIED_BYTES = 4 << 20
COPY_INTERVAL_SECONDS = 0.5

# A new home needs a copy of the base template and its boot snapshot.
MIN_FREE_BYTES_FOR_NEW_HOME = 2 << 30
# A used home only gets a warning. It must start, or nobody could delete a sandbox to free its disk.
MIN_FREE_BYTES_FOR_USED_HOME = 64 << 20
