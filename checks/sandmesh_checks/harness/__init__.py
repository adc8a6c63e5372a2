"""A temporary stack and a test internet, shared by `verify`, the benchmarks and the tests."""
