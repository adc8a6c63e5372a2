"""Sandboxes' reports: what each ran, reached and used, joined from its stays on workers."""
