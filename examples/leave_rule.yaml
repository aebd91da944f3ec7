# This trains against a custom leave rule. Run it from the folder that holds `examples`.
#   kuaisim run examples/leave_rule.yaml
name: leave_rule
simulator: sims/kuairand
task: session
env: {leave: "examples.leave_rule:Boredom"}
algorithms:
  ddpg: {}
user_steps: 300_000
