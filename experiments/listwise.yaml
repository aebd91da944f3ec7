# Every baseline of the listwise task.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/listwise.yaml
name: listwise
simulator: sims/kuairand
task: listwise
algorithms:
  random: {}
  popular: {}
  best_rate: {}
  best_fixed: {}
  logging_policy: {}
  myopic_oracle: {}
  cf: {}
  listcvae: {}
  prm: {}
  gfn4rec: {}
  sasrec: {}
  tiger: {}
  grpo: {init: tiger}
seeds: [0, 1, 2, 3, 4]
user_steps: 300_000
evaluation: {every: 50_000, users: 2048}
