# The user quits when one topic fills too much of the last slates.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/filter_bubble.yaml
name: filter_bubble
simulator: sims/kuairand
task: session
env:
  leave: probabilistic
  scenario: filter_bubble
algorithms:
  best_fixed: {}
  slateq: {gamma: 0.9, encoder: topics}
  slot_ppo: {gamma: 0.97}
  myopic_slot_ppo: {algorithm: slot_ppo, gamma: 0}
seeds: [0, 1, 2]
user_steps: 500_000
evaluation: {every: 125_000, users: 2048}
