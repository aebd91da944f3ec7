# Tune a learner of the listwise task, then train its best settings on fresh seeds.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim sweep experiments/listwise-sweep.yaml
name: listwise-sweep
simulator: sims/kuairand
task: listwise
algorithms:
  cf:
    lr: {log_uniform: [2e-4, 5e-3]}
    noise: {uniform: [0.05, 0.5]}
    batch_size: {choice: [128, 256, 512]}
sweep: {search: optuna, trials: 16, minutes: 20}
seeds: [0, 1, 2]
user_steps: 300_000
evaluation: {every: 37_500, users: 2048}
