# Every key of a preset, at its default. A preset may also list values for any knob, as in `staged: [false]`.
schema: 1
budget: 5m
window: 2.5s # of steady training in each trial, unless its rate is clear sooner
screen_share: 0.05 # of the budget, after which a trial must promise much, or repay its time in the job
patience: 0.005 # screening ends when no trial is expected to save this share of the job's time
exhaustive: false # true tries every value of every knob once
try_listed: true # false only keeps to the listed values, and need not try each
time_alone: true # false times workers, batch, cache and AMP one by one only where values are listed
max_pairs: 6 # the most rounds of confirmation: 6, 3 or 0
headroom: 0.15
stall: 60s # without progress, after which a trial counts as hung
allow: settings # or rounding, or nothing: what may change in the training
stock_only: false
large_batch: false
nondeterministic: false
accelerations: auto # or none, or a list of those that may be tried
