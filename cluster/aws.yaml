# A cluster on AWS, whose workers scale from zero. Validated, but never launched.
# See docs/how-to/clusters.md.
# Fill in each <...>. Then, from the repository's root:
#   pip install --constraint constraints.txt boto3 && make wheel && ray up cluster/aws.yaml
cluster_name: kuaisim
auth_mode: token
max_workers: 10
idle_timeout_minutes: 5

# Ray's security group admits ssh and the cluster's own nodes. Add no port to it.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # Drivers and MLflow only.
    node_config: &node
      InstanceType: m7i.xlarge
      ImageId: <AMI of Ubuntu 24.04 with NVIDIA driver 580 or later>
      # Its role must reach the bucket, run EC2 instances, and pass itself on to them.
      IamInstanceProfile: {Name: <instance profile>}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  rollout:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      <<: *node
      InstanceType: m7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
  learner:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g6.2xlarge

file_mounts:
  ~/kuaisim/dist: ./dist
  ~/kuaisim/cluster: ./cluster
  ~/kuaisim/constraints.txt: ./constraints.txt

initialization_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=300 update
  # On a GPU, torch.compile needs g++ and Python's headers.
  - sudo apt-get -o DPkg::Lock::Timeout=300 install -y g++ python3-dev python3-venv
setup_commands:
  - bash ~/kuaisim/cluster/install.sh boto3
  - bash ~/kuaisim/cluster/configure.sh s3://<bucket> http://127.0.0.1:5000
# Left out, these two would default to Ray's own, which install other versions.
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
