"""`start --peers`: the head follows the Redis primary that Sentinel elects."""
