"""Each module measures raykeeper beside a baseline, in the same run. docs/benchmarks.md has the method."""
