"""Machines made of namespaces, and the real servers that tests run on them. See docs/contributing.md."""
