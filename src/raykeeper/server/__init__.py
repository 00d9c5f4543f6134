"""The archive over HTTP: Ray's API and dashboard, our own pages, and the gateway before a live Ray."""
