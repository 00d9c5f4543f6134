"""What the samples of a node's usage and the events of its GPUs add to a verdict."""
