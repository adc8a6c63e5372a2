"""Decides where VMs run: capacity, quotas, placement, cordons and drains."""
