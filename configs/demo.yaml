# For `--demo`, whose steps are short.
schema: 1
budget: 90s
window: 1.2s
