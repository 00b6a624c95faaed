# Trains on a cluster of its own. Set the image and the storage class, and then:
#     kubectl apply -f examples/kuberay/rayjob.yaml
# The image needs raykeep, and the release of Ray that rayVersion names.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raykeep-runs
spec:
  accessModes: [ReadWriteMany]
  storageClassName: your-shared-file-system
  resources:
    requests:
      storage: 1Ti
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raykeep-grpo
spec:
  entrypoint: raykeep run grpo run_dir=/shared/runs/a policy.ranks=8
  # After the loss of the head, a new cluster runs the same command, which resumes.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray's head does not start without a token. KubeRay makes one, and gives it to every pod.
    authOptions:
      mode: token
    headGroupSpec:
      # No role runs beside the driver, so that none can have its container killed for memory.
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: &security
            fsGroup: 100  # of the user in Ray's images
          containers:
            - name: ray-head
              image: &image your-image-with-raykeep
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                # Ray then kills one worker well before the kernel kills the whole container.
                - {name: RAY_memory_usage_threshold, value: "0.9"}
                - {name: RAY_task_events_max_num_task_in_gcs, value: "10000"}
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
              volumeMounts: &mounts
                - {name: runs, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: runs
              persistentVolumeClaim: {claimName: raykeep-runs}
            - name: shm
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: &worker {cpu: "60", memory: 480Gi, nvidia.com/gpu: "8"}
                  limits: *worker
                volumeMounts: *mounts
            volumes: *volumes
