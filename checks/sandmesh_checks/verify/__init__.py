"""`sandmesh verify`: checks that a stack's boundaries hold."""
