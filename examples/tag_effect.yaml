# This trains in a custom scenario, at two values of its option, and reports a custom metric.
# Run it from the folder that holds `examples`.
#   kuaisim run examples/tag_effect.yaml
name: tag_effect
simulator: sims/kuairand
task: session
env:
  scenario: {name: "examples.tag_effect:TagEffect", lift: {grid: [0, 1]}}
algorithms:
  a2c: {encoder: topics}
user_steps: 200_000
evaluation:
  metrics: ["examples.tag_effect:TagShare", category_entropy]
