"""Verifies tokens, checks permissions and rate limits, and ends calls on revocation."""
