# A cluster on your own machines, which you reach by ssh. See docs/how-to/clusters.md.
# Fill in each <...>. Then, from the repository's root:
#   make wheel && ray up cluster/local.yaml
cluster_name: kuaisim
auth_mode: token

provider:
  type: local
  head_ip: <head address>  # Private addresses: Ray's nodes listen on them.
  worker_ips: [<worker address>]
auth:
  ssh_user: <user>
  ssh_private_key: <key file>

file_mounts:
  ~/kuaisim/dist: ./dist
  ~/kuaisim/cluster: ./cluster
  ~/kuaisim/constraints.txt: ./constraints.txt

setup_commands:
  - bash ~/kuaisim/cluster/install.sh
  # The storage is a URI such as s3://bucket, or a folder that every node mounts.
  - bash ~/kuaisim/cluster/configure.sh <storage> http://127.0.0.1:5000

head_start_ray_commands:
  - ray stop
  # Under the newer autoscaler, a listed worker is never started.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --node-ip-address=<head address>
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
