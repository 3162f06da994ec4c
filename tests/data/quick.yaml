# Only the baseline, what is pinned or listed, and their soaks.
budget: 10m
window: 0.1s
patience: 1
max_pairs: 0
