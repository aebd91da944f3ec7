# A KubeRay RayJob that starts a cluster, runs one experiment, and removes the cluster.
# It has NEVER BEEN RUN. It is only validated against the schema of KubeRay 1.7.0.
# See docs/how-to/clusters.md. Fill in each <...>. Then, from the repository's root:
#   kubectl create configmap kuaisim-experiments --from-file=experiments
#   kubectl create secret generic kuaisim-storage --from-env-file=<file of credentials>
#   kubectl apply --filename cluster/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kuaisim
spec:
  entrypoint: >-
    python -m kuaisim run /experiments/session.yaml
    simulator=s3://<bucket>/sims/kuairand resources.env_runners=2 user=<your name>
  backoffLimit: 2  # Each retry gets a new cluster, and continues from the checkpoints in storage.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"  # The image's own, from constraints.txt.
    authOptions:
      mode: token  # KubeRay makes the token, and gives it to the pods in a Secret.
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # The head runs only the driver.
      template:
        spec:
          containers:
            - name: ray-head
              image: &image <your image>
              env: &env
                - {name: KUAISIM_STORAGE, value: "s3://<bucket>"}
                # That server refuses this name unless it was started with:
                #   --allowed-hosts '<MLflow host>:5000,localhost:*,127.0.0.1:*'
                - {name: MLFLOW_TRACKING_URI, value: "http://<MLflow host>:5000"}
              envFrom: &credentials
                - secretRef: {name: kuaisim-storage, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: experiments, mountPath: /experiments, readOnly: true}
          volumes:
            - name: experiments
              configMap: {name: kuaisim-experiments}
    workerGroupSpecs:
      # The size is fixed, because kuaisim refuses a trial that does not fit the pods that are up.
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *env
                envFrom: *credentials
                resources:  # Ray takes its CPUs and GPUs from the limits. For a GPU, add nvidia.com/gpu.
                  requests: {cpu: "8", memory: 32Gi}
                  limits: {cpu: "8", memory: 32Gi}
