"""Speed and memory, against the peers, on a GPU. Run `python -m benchmarks --help`."""
