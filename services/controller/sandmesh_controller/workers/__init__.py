"""Talks to workers: sends each sandbox's order, and records their answers and reports."""
