# Tune a learner of the session task, then train its best settings on fresh seeds.
#   kuaisim fit kuairand-pure --out sims/kuairand
#   kuaisim sweep experiments/session-sweep.yaml
name: session-sweep
simulator: sims/kuairand
task: session
algorithms:
  ddpg:
    actor_lr: {log_uniform: [3e-5, 3e-3]}
    critic_lr: {log_uniform: [1e-4, 1e-2]}
    gamma: {choice: [0, 0.5, 0.9]}
    steps_per_sync: {integer: [2, 16]}
sweep: {search: optuna, trials: 16, minutes: 20}
seeds: [0, 1, 2]
user_steps: 400_000
evaluation: {every: 50_000, users: 2048}
