"""The templates that a project can create sandboxes from."""
