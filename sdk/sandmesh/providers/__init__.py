"""Sandboxes for evaluation harnesses: `inspect` is for Inspect AI, and `harbor` for Harbor.

Each describes its task as a Compose project. `plans` decides how that runs, and `launcher` runs it.
"""
