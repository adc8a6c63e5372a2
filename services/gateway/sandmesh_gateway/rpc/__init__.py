"""Admits each call, finds the service that answers it, and relays it there."""
