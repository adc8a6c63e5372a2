"""Compares two clones of a sandbox's disk, in a VM where nothing of the sandbox's runs."""
