# A cluster on GCP, whose workers scale from zero. Validated, but never launched.
# See docs/how-to/clusters.md.
# Fill in each <...>. Then, from the repository's root:
#   pip install --constraint constraints.txt google-api-python-client
#   make wheel && ray up cluster/gcp.yaml
cluster_name: kuaisim
auth_mode: token
max_workers: 10
idle_timeout_minutes: 5

# The default network admits ssh and its own nodes, and no port of Ray's or MLflow's. Add none.
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: <project>
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # Drivers and MLflow only.
    node_config: &node
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 150
            sourceImage: <image of Ubuntu 24.04 with NVIDIA driver 580 or later>
      serviceAccounts:  # The account that Ray makes. Workers need it too, to reach the bucket.
        - email: ray-autoscaler-sa-v1@<project>.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  rollout:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      <<: *node
      machineType: n2-standard-16
      scheduling: {preemptible: true}
  learner:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *node
      machineType: g2-standard-8
      scheduling: {onHostMaintenance: TERMINATE}

file_mounts:
  ~/kuaisim/dist: ./dist
  ~/kuaisim/cluster: ./cluster
  ~/kuaisim/constraints.txt: ./constraints.txt

initialization_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=300 update
  # On a GPU, torch.compile needs g++ and Python's headers.
  - sudo apt-get -o DPkg::Lock::Timeout=300 install -y g++ python3-dev python3-venv
setup_commands:
  - bash ~/kuaisim/cluster/install.sh google-api-python-client
  - bash ~/kuaisim/cluster/configure.sh gs://<bucket> http://127.0.0.1:5000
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
