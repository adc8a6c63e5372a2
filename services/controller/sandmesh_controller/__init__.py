"""The controller: it keeps desired state, and runs operations, placement, quotas and timers."""
