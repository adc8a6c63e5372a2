"""What is known of each sandbox: its slot, pinned addresses, grants and log."""
