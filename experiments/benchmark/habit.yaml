# Occasional and regular users come back for different things.
# To use a copy of the data that you have, add data=FOLDER.
name: benchmark-habit
data: kuairand-pure
fit: {subset: kuairand-v1}
task: retention
env:
  scenario:
    habit: {spread: 1}
algorithms:
  gap_rule: {}
  cem: {step_size: 0.3, least_spread: 0.1}
  td3: {encoder: topics, gamma: 0.3, actor_lr: 0.0003}
  rlur: {encoder: topics, immediate_weight: 1, actor_lr: 0.001}
  ppo: {encoder: topics, gamma: 0.97, lr: 0.001}
seeds: [0, 1, 2]
user_steps: 600_000
evaluation: {every: 300_000, users: 8192, worlds: 8}
