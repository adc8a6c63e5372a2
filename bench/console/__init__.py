"""What the console costs in a real browser."""
