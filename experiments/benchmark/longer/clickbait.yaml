# The setting clickbait, with a longer budget and a longer horizon than the published rows have.
# It is not part of the benchmark's table. These settings were chosen on a seed that is not reported.
name: longer-clickbait
data: kuairand-pure
fit: {subset: kuairand-v1}
task: session
env:
  leave: probabilistic
  scenario:
    hidden_interests: {spread: 1}
    clickbait: {spread: 0.5}
algorithms:
  playlist: {}
  slot_ppo: {gamma: 0.98, gae_lambda: 0.8}
  myopic_slot_ppo: {algorithm: slot_ppo, gamma: 0}
seeds: [0, 1, 2]
user_steps: 1_500_000
evaluation: {every: 1_500_000, users: 16384, worlds: 8}
