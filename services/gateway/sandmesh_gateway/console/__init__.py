"""Serves the web console, which is built from `console/` in the repository."""
