# Too many clicks on one topic bore the user for the next few requests.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/boredom.yaml
name: boredom
simulator: sims/kuairand
task: session
env:
  leave: probabilistic
  scenario: boredom
algorithms:
  best_fixed: {}
  slateq: {gamma: 0.8, encoder: topics}
  slot_ppo: {gamma: 0.97}
  myopic_slot_ppo: {algorithm: slot_ppo, gamma: 0}
seeds: [0, 1, 2]
user_steps: 500_000
evaluation: {every: 125_000, users: 2048}
