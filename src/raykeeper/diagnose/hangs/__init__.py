"""Hangs: which job stands still, and who waits for whom."""
