"""`run` across a Slurm allocation."""
