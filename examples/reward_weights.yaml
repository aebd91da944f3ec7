# Train on likes, while users and metrics stay as they are. Compare behaviour/is_like_rate.
#   kuaisim run examples/reward_weights.yaml
name: reward_weights
simulator: sims/kuairand
task: listwise
algorithms:
  cf: {}
  for_likes: {algorithm: cf, reward: {is_like: 1}}
user_steps: 300_000
