"""E2B's templates: builds, the files that they copy, their logs, and tags."""
