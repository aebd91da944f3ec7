# Clicks on items of poor hidden quality make the user leave sooner.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/clickbait.yaml
name: clickbait
simulator: sims/kuairand
task: session
env:
  leave: probabilistic
  scenario: clickbait
algorithms:
  best_fixed: {}
  slateq: {gamma: 0.9, encoder: topics}
  slot_ppo: {gamma: 0.97}
  myopic_slot_ppo: {algorithm: slot_ppo, gamma: 0}
seeds: [0, 1, 2]
user_steps: 1_000_000
evaluation: {every: 200_000, users: 2048}
