"""The E2B API. Each request becomes native calls, which pass admission like any client's."""
