# The sweep that chose the session task's published settings, in the setting boredom.
# Each learner gets six trials, on seeds that are not reported.
name: benchmark-tuning-session
data: kuairand-pure
fit: {subset: kuairand-v1}
task: session
env:
  leave: probabilistic
  scenario:
    hidden_interests: {spread: 1}
    boredom: {spread: 1}
algorithms:
  cf: {encoder: topics, lr: {grid: [0.001, 0.002, 0.004]}, noise: {grid: [0.1, 0.25]}}
  ddpg: {encoder: topics, gamma: {grid: [0, 0.5, 0.8]}, actor_lr: {grid: [0.0007, 0.002]}}
  td3: {encoder: topics, gamma: {grid: [0, 0.5, 0.8]}, actor_lr: {grid: [0.0004, 0.001]}}
  a2c: {encoder: topics, gamma: {grid: [0, 0.5, 0.8]}, lr: {grid: [0.0009, 0.002]}}
  hac: {encoder: topics, gamma: {grid: [0, 0.5, 0.8]}, supervision: {grid: [5, 55]}}
  slateq: {encoder: topics, gamma: {grid: [0.3, 0.6, 0.8]}, lr: {grid: [0.001, 0.002]}}
  slot_ppo: {gamma: {grid: [0.8, 0.9, 0.97]}, lr: {grid: [0.0012, 0.002]}}
  sasrec: {lr: {grid: [0.0005, 0.002, 0.005]}, updates_per_step: {grid: [0.5, 1]}}
  tiger: {lr: {grid: [0.0005, 0.002, 0.005]}, levels: {grid: [2, 3]}}
  grpo: {init: start, lr: {grid: [0.0005, 0.001, 0.003]}, kl: {grid: [0.01, 0.1]}}
  start: {algorithm: sasrec}
sweep: {search: grid, seed: 100}
seeds: [100]
user_steps: 400_000
evaluation: {every: 200_000, users: 2048, seed: 100}
