# This trains DDPG with a custom encoder. Run it from the folder that holds `examples`.
#   kuaisim run examples/encoder.yaml
name: encoder
simulator: sims/kuairand
task: session
algorithms:
  ddpg:
    encoder: {name: "examples.encoder:Attention", hidden: {grid: [32, 128]}}
user_steps: 200_000
