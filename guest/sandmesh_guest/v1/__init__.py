"""The agent protocol's messages, generated from its protos."""
