# The benchmark's session task, on KuaiRand-Pure from 25 April to 8 May.
# To use a copy that you have, add data=FOLDER.
name: benchmark-session
data: kuairand-pure
fit: {subset: kuairand-v1}
task: session
algorithms:
  best_fixed: {}
  cf: {}
seeds: [0, 1, 2]
user_steps: 1_000_000
evaluation: {every: 250_000, users: 4096, worlds: 8}
