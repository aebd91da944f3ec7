# This pre-trains TIGER on the log, and tunes it with GRPO's loss and with another.
# Run it from the folder that holds `examples`.
#   kuaisim run examples/gspo.yaml
name: gspo
simulator: sims/kuairand
task: listwise
algorithms:
  tiger: {}
  grpo: {init: tiger}
  gspo: {algorithm: "examples.gspo:GSPO", init: tiger}
user_steps: 300_000
