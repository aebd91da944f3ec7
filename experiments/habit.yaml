# Occasional and regular users come back for different things. CEM finds constant fusion weights.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/habit.yaml
name: habit
simulator: sims/kuairand
task: retention
env:
  scenario: habit
algorithms:
  cem: {}
  ppo: {encoder: topics, gamma: 0.9, lr: 3.0e-3}
seeds: [0, 1, 2]
user_steps: 1_200_000
evaluation: {every: 200_000, users: 8192}
