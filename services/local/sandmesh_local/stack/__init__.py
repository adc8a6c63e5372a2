"""A stack's files, users, sockets and processes on this machine."""
