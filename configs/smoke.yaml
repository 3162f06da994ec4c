# For CI: shows in under a minute that the job trains, and roughly how fast. Gains stay unconfirmed.
schema: 1
budget: 52s
window: 0.6s
screen_share: 0.3
patience: 0.02
time_alone: false
max_pairs: 0
stall: 30s
