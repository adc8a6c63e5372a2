"""Checks that this host can run a stack."""
