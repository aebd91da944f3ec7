# The sweep that chose the retention task's published settings, in the setting habit.
# Each learner gets six trials, on seeds that are not reported.
name: benchmark-tuning-retention
data: kuairand-pure
fit: {subset: kuairand-v1}
task: retention
env:
  scenario:
    habit: {spread: 1}
algorithms:
  cem: {step_size: {grid: [0.3, 0.5, 0.8]}, least_spread: {grid: [0.1, 0.2]}}
  td3: {encoder: topics, gamma: {grid: [0.3, 0.7, 0.9]}, actor_lr: {grid: [0.0003, 0.001]}}
  rlur: {encoder: topics, immediate_weight: {grid: [0.01, 0.1, 1]}, actor_lr: {grid: [0.0002, 0.001]}}
  ppo: {encoder: topics, gamma: {grid: [0.7, 0.9, 0.97]}, lr: {grid: [0.001, 0.003]}}
sweep: {search: grid, seed: 100}
seeds: [100]
user_steps: 600_000
evaluation: {every: 300_000, users: 4096, seed: 100}
