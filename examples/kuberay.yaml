# A search on Kubernetes with no shared volume. Fill in YOUR_IMAGE, which has raytrain-neuro, and YOUR_BUCKET. Then:
#
#   kubectl create secret generic s3-keys --from-env-file=s3.env
#   kubectl apply -f examples/kuberay.yaml
#
# s3.env sets AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_DEFAULT_REGION, and AWS_ENDPOINT_URL outside AWS.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tune-mtm
spec:
  entrypoint: >-
    raytrain-neuro tune --space mtm_10m --device gpu
    --data s3://YOUR_BUCKET/recordings --out s3://YOUR_BUCKET/runs/mtm --resume
  # Each retry gets a new cluster, and resumes from the bucket.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  # By default, Ray kills a stopped job after 3 s, which is too soon to save the trials.
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "60"
  rayClusterSpec:
    # KubeRay 1.6 or later makes a token and gives it to the pods. For that, it has to know the image's Ray.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      # The head's cores are kept for the command.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              # Only the head reads and writes the bucket.
              envFrom: [{secretRef: {name: s3-keys}}]
              resources:
                # The disk holds a copy of the recordings and the prepared sessions.
                limits: {cpu: 4, memory: 16Gi, ephemeral-storage: 200Gi}
              volumeMounts: [{name: scratch, mountPath: /tmp}]
          volumes: [{name: scratch, emptyDir: {}}]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  # The disk holds this node's shard of the data, if it is too large for the object store.
                  limits: {cpu: 4, memory: 32Gi, ephemeral-storage: 50Gi, nvidia.com/gpu: 1}
                volumeMounts: [{name: scratch, mountPath: /tmp}]
            volumes: [{name: scratch, emptyDir: {}}]
