# The sweep that chose the listwise task's published settings, in the setting cold_start.
# Each learner gets six trials, on seeds that are not reported.
name: benchmark-tuning-listwise
data: jester
fit: {subset: jester-v1}
task: listwise
env: {history: none, slate_size: 3, requests: 8, rho: 0}
algorithms:
  cf: {lr: {grid: [0.0005, 0.001, 0.002]}, noise: {grid: [0.1, 0.4]}}
  listcvae: {lr: {grid: [0.0005, 0.001, 0.002]}, beta: {grid: [0.2, 0.45]}}
  prm: {lr: {grid: [0.0005, 0.001, 0.002]}, noise: {grid: [0.1, 0.4]}}
  sasrec: {lr: {grid: [0.0005, 0.002, 0.005]}, updates_per_step: {grid: [0.5, 1]}}
  tiger: {lr: {grid: [0.0005, 0.002, 0.005]}, levels: {grid: [2, 3]}}
  grpo: {init: start, lr: {grid: [0.0005, 0.001, 0.003]}, kl: {grid: [0.01, 0.1]}}
  start: {algorithm: sasrec}
sweep: {search: grid, seed: 100}
seeds: [100]
user_steps: 200_000
evaluation: {every: 100_000, users: 4096, seed: 100}
