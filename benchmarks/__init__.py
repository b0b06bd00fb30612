"""Speed as ratios against peers, timed in one run. Run `python -m benchmarks [suite ...]`."""
