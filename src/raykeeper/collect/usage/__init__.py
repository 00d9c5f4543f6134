"""Samples what a node uses, watches its GPUs, and warns when memory or disk is about to run out."""
