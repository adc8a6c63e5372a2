"""What each sandbox ran and used on this worker: the worker's part of the sandbox's report."""
