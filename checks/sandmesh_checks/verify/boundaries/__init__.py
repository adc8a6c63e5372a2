"""The checks of the four boundaries."""
