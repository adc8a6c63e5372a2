"""Takes snapshots, and turns stored ones into what a VM is restored from."""
