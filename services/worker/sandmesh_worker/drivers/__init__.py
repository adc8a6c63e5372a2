"""Boots, confines, saves and restores VMs. Both drivers implement `interface.py`."""
