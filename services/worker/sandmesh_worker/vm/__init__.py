"""Launches VMs in their network slots, within the host's capacity, and pools warm ones."""
