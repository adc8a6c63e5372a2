"""The bounds on network slots."""

# A default range has this prefix. It holds the node's address and `MAX_SLOTS` more.
RANGE_PREFIX = 20
MAX_SLOTS = 4093
# One step is a few netlink calls. Past this, the helper is taken to be stuck and is replaced.
HELPER_SECONDS = 60.0
# Between attempts to make a spare slot, so that a lasting fault does not spin.
SPARE_RETRY_SECONDS = (1.0, 10.0)
# Every new flow takes an entry in the kernel's shared tracking table before the node has judged
# it. The slot passes this many times the sandbox's own rates, so that the node's limits, which
# are logged, act first.
FLOW_RATE_HEADROOM = 2
FLOW_BURST_SECONDS = 5
