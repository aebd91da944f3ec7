# The offline learners, on a mediocre policy's trajectories and on the real log.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim collect logging_policy --simulator sims/kuairand --episodes 30000 --out logs/platform
#   kuaisim run experiments/offline.yaml
name: offline
simulator: sims/kuairand
task: session
algorithms:
  logging_policy: {}
  bc: {data: logs/platform}
  sqn: {data: logs/platform}
  bcq: {data: logs/platform}
  cql: {data: logs/platform}
  topk_reinforce: {data: logs/platform}
  bc_on_the_log: {algorithm: bc, data: log}
  topk_reinforce_on_the_log: {algorithm: topk_reinforce, data: log}
seeds: [0, 1, 2]
user_steps: 200_000
evaluation: {every: 100_000, users: 2048}
