"""Dockerfiles, `.dockerignore` files and image references, as client and server read them."""
