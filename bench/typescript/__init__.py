"""The TypeScript SDK against the Python one. It runs only in a checkout."""
