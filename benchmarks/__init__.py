"""jailer's speed and memory, beside the alternatives. Run `python -m benchmarks --help`."""
