# This trains against a custom return rule. Run it from the folder that holds `examples`.
#   kuaisim run examples/return_rule.yaml
name: return_rule
simulator: sims/kuairand
task: retention
env: {returns: "examples.return_rule:Goodwill"}
algorithms:
  rlur: {}
user_steps: 300_000
