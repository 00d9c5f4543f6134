"""Each run and job in one line: its outcome, its duration and its cause."""
