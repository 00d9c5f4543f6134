"""The archive format and the stores that hold it. Knows nothing of Ray. See docs/format.md."""
