"""Kubernetes reads, KubeRay and Domino, and adding the collector to a manifest."""
