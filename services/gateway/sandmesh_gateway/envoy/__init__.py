"""Configures and runs the Envoy on the public ports."""
