"""Signs tokens, and tells gateways the public keys and revocations."""
