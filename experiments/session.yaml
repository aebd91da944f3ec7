# The session task's baselines and RL learners, with cf as the supervised learner to beat.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim run experiments/session.yaml
name: session
simulator: sims/kuairand
task: session
algorithms:
  random: {}
  popular: {}
  best_rate: {}
  best_fixed: {}
  logging_policy: {}
  myopic_oracle: {}
  cf: {}
  ddpg: {}
  td3: {}
  a2c: {}
  hac: {}
  ppo: {}
  sac: {}
  slateq: {}
  topk_reinforce: {}
  slot_ppo: {}
  sasrec: {}
  tiger: {}
  grpo: {init: tiger}
seeds: [0, 1, 2, 3, 4]
user_steps: 1_000_000
evaluation: {every: 100_000, users: 2048}
