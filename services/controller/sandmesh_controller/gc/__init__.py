"""Garbage-collects what no row refers to, on workers and in the S3 bucket."""
