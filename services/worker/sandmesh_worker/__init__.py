"""The worker: runs one node's VMs, and keeps their disks, snapshots and output logs."""
