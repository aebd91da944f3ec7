# Tune a learner of the retention task, then train its best settings on fresh seeds.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim sweep experiments/retention-sweep.yaml
name: retention-sweep
simulator: sims/kuairand
task: retention
algorithms:
  rlur:
    actor_lr: {log_uniform: [3e-5, 3e-3]}
    noise: {uniform: [0.1, 0.6]}
    immediate_weight: {log_uniform: [0.1, 10]}
sweep: {search: optuna, trials: 16, minutes: 20}
seeds: [0, 1, 2]
user_steps: 400_000
evaluation: {every: 100_000, users: 4096}
