"""What will go wrong on this host, and what dead clusters have left on it."""
