"""The gateway: serves the public API through Envoy, and authenticates and routes each call."""
