"""The HTTP that Envoy's transcoder cannot do: strict JSON checks and raw file bodies."""
