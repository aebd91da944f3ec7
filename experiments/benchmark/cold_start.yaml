# The benchmark's cold start: a new user's taste in jokes must be learned within the session.
# To use a copy of Jester that you have, add data=FOLDER.
name: benchmark-cold_start
data: jester
fit: {subset: jester-v1}
task: listwise
env: {history: none, slate_size: 3, requests: 8, rho: 0}
algorithms:
  best_fixed: {}
  cf: {}
seeds: [0, 1, 2]
user_steps: 1_000_000
evaluation: {every: 250_000, users: 4096, worlds: 8}
