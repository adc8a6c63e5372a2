"""Random operations on real VMs, while processes are killed, the disk fills and the power is cut.

    sudo .venv/bin/python -m tests.e2e.chaos [--seed N] [--operations N] [--kills N]

Each sandbox holds a counter in a process's memory, counts its commands, and has files that were
acknowledged. These are problems:

- An operation that fails, unless a crash hit its sandbox, or it lacked room while the disk was full
- A count that is lost or repeated, unless a crash took the memory of a sandbox that had a VM
- An acknowledged file that is missing or wrong, whatever happened
- An operation left open, and anything left on the host
"""
