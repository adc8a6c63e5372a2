"""A VM's network: its slot, and the policy that the egress service enforces on it."""
