# The cold start, scored on the real ratings of 573 people whom the fit never saw, once each.
# To use a copy of Jester that you have, add data=FOLDER.
name: benchmark-cold_start_real
data: jester
fit: {subset: jester-v1}
task: listwise
env: {history: none, slate_size: 3, requests: 8, rho: 0}
algorithms:
  best_fixed: {}
  cf: {}
seeds: [0, 1, 2]
user_steps: 1_000_000
evaluation: {every: 250_000, users: 573, simulator: held_out}
