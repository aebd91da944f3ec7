# The cold start, scored on the real ratings of 573 people whom the fit never saw, once each.
# To use a copy of the data that you have, add data=FOLDER.
name: benchmark-cold_start_real
data: jester
fit: {subset: jester-v1}
task: listwise
env: {history: none, slate_size: 3, requests: 8, rho: 0}
algorithms:
  playlist: {}
  adaptive: {}
  cf: {lr: 0.0005, noise: 0.1}
  listcvae: {lr: 0.0005, beta: 0.45}
  prm: {lr: 0.001, noise: 0.1}
  sasrec: {lr: 0.0005, updates_per_step: 0.5}
  tiger: {lr: 0.005, levels: 2}
  grpo: {init: sasrec, lr: 0.001, kl: 0.01}
seeds: [0, 1, 2]
user_steps: 200_000
evaluation: {every: 100_000, users: 573, simulator: held_out}
