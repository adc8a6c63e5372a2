"""Creates sandboxes and runs their state machine. It changes rows, and calls no worker."""
