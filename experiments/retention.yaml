# Every baseline of the retention task.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/retention.yaml
name: retention
simulator: sims/kuairand
task: retention
algorithms:
  random: {}
  uniform: {}
  click_only: {}
  cem: {}
  td3: {}
  rlur: {}
  ppo: {}
  sac: {}
  gfn4retention: {}
seeds: [0, 1, 2, 3, 4]
user_steps: 1_200_000
evaluation: {every: 200_000, users: 8192}
