# The session task, on KuaiRand-Pure from 25 April to 8 May.
# To use a copy of the data that you have, add data=FOLDER.
name: benchmark-session
data: kuairand-pure
fit: {subset: kuairand-v1}
task: session
algorithms:
  playlist: {}
  adaptive: {}
  cf: {encoder: topics, lr: 0.001, noise: 0.1}
  ddpg: {encoder: topics, gamma: 0.8, actor_lr: 0.002}
  td3: {encoder: topics, gamma: 0.5, actor_lr: 0.0004}
  a2c: {encoder: topics, gamma: 0.8, lr: 0.0009}
  hac: {encoder: topics, gamma: 0.8, supervision: 5}
  slateq: {encoder: topics, gamma: 0.8, lr: 0.002}
  slot_ppo: {gamma: 0.97, lr: 0.002}
  sasrec: {lr: 0.0005, updates_per_step: 0.5}
  tiger: {lr: 0.005, levels: 2}
  grpo: {init: sasrec, lr: 0.003, kl: 0.01}
  myopic_slot_ppo: {algorithm: slot_ppo, gamma: 0, lr: 0.002}
seeds: [0, 1, 2]
user_steps: 400_000
evaluation: {every: 200_000, users: 4096, worlds: 8}
