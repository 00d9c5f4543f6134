"""Sampling the stacks of a session's processes, and storing them when they matter."""
