# A new topic costs clicks at first, and then becomes an interest.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/interest_growth.yaml
name: interest_growth
simulator: sims/kuairand
task: session
env:
  leave: probabilistic
  scenario: interest_growth
algorithms:
  best_fixed: {}
  slateq: {gamma: 0.9, encoder: topics}
  slot_ppo: {gamma: 0.97}
  myopic_slot_ppo: {algorithm: slot_ppo, gamma: 0}
seeds: [0, 1, 2]
user_steps: 400_000
evaluation: {every: 100_000, users: 2048}
