"""The tables, their migrations, and messages between replicas."""
