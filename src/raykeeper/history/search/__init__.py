"""Searching logs with grep's patterns. `searching.search` is the way in."""
