"""One sandbox's life on this worker: its orders, its state and its record."""
