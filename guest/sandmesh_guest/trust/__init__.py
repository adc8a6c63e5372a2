"""Makes every common TLS client in a root trust the deployment's CA, without running their tools.

The agent does it for the sandbox, and `sandmesh_guest.runc` for each container.
"""
