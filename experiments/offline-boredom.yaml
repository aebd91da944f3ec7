# Whether an offline learner can plan.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim collect best_fixed --simulator sims/kuairand --episodes 20000 --temperature 0.7 \
#     --out logs/boredom env.scenario=boredom env.leave=probabilistic
#   kuaisim run experiments/offline-boredom.yaml
name: offline-boredom
simulator: sims/kuairand
task: session
env:
  leave: probabilistic
  scenario: boredom
algorithms:
  cql: {data: logs/boredom, encoder: topics, gamma: 0.8}
  myopic_cql: {algorithm: cql, data: logs/boredom, encoder: topics, gamma: 0}
seeds: [0, 1, 2]
user_steps: 600_000
evaluation: {every: 300_000, users: 2048}
