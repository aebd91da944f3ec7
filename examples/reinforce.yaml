# This trains a custom algorithm. Run it from the folder that holds `examples`.
#   kuaisim run examples/reinforce.yaml
name: reinforce
simulator: sims/kuairand
task: session
algorithms:
  reinforce: {algorithm: "examples.reinforce:Reinforce", gamma: 0.5}
user_steps: 500_000
