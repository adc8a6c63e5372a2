"""Reads Compose files as Docker Compose does, into one document that needs no other file."""
