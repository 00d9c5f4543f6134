"""Adds the collector to KubeRay's manifests."""
