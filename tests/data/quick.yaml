# Only the baseline, what is pinned or listed, and their stress tests.
budget: 10m
window: 0.1s
patience: 1
time_alone: false
max_pairs: 0
