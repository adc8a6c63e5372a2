"""A small internet in a network namespace, whose servers record all that reaches them."""
