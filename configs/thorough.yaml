# For a job that will run for days: longer trials, and every value of every knob at least once.
schema: 1
budget: 30m
window: 10s
screen_share: 0.6
patience: 0.001
exhaustive: true
stall: 180s
