"""The read model: runs, nodes and files, and the REFs that name them."""
