"""Many collectors, readers, `compact` and `prune` on a failing MinIO, killed at random."""
