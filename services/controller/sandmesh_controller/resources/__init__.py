"""What every API resource needs: who sees it, field checks, its API form, its operations."""
