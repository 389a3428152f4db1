# For KubeRay 1.7. Create the Secrets first: see docs/deploying.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: quantfleet
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: quantfleet-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300 # A worker that leaves takes its cache and compiled kernels with it.
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    serviceType: ClusterIP # The token crosses plain HTTP.
    rayStartParams:
      num-cpus: "0" # Drivers run here, and tasks do not.
      object-store-memory: "268435456" # Tensors go through S3.
    template:
      metadata:
        annotations:
          # Running drivers die with the head.
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        restartPolicy: Never # The operator replaces pods, as autoscaler v2 requires.
        securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: head
            image: quantfleet:0.1.0
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            envFrom:
              - secretRef: {name: quantfleet-s3}
            env:
              - {name: QUANTFLEET_DEVICE, value: cuda}
              # The groups below. A task that neither could hold is refused, and does not wait for ever.
              - name: QUANTFLEET_NODE_TYPES
                value: >-
                  [{"cpus": 8, "gpus": 1, "memory": "48GiB", "disk_gb": 100, "most": 8},
                  {"cpus": 8, "memory": "32GiB", "disk_gb": 100, "most": 4}]
              - {name: QUANTFLEET_GPU_MEMORY, value: 24GB}
              - {name: QUANTFLEET_CACHE_SIZE, value: 2GB}
            resources:
              limits: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
  workerGroupSpecs:
    # Add a nodeSelector if the cluster has GPUs smaller than QUANTFLEET_GPU_MEMORY.
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      resources: {disk_gb: "100"} # The disk that the cache leaves to tasks.
      rayStartParams:
        object-store-memory: "268435456"
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: quantfleet:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              envFrom:
                - secretRef: {name: quantfleet-s3}
                - secretRef: {name: quantfleet-hub, optional: true}
              env:
                - {name: QUANTFLEET_CACHE_SIZE, value: 100GB}
              resources:
                limits: {cpu: "8", memory: 48Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: cache, emptyDir: {}}
    # So that a task which needs no GPU does not start a GPU node.
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      resources: {disk_gb: "100"} # The disk that the cache leaves to tasks.
      rayStartParams:
        object-store-memory: "268435456"
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: worker
              image: quantfleet:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              envFrom:
                - secretRef: {name: quantfleet-s3}
                - secretRef: {name: quantfleet-hub, optional: true}
              env:
                - {name: QUANTFLEET_CACHE_SIZE, value: 100GB}
              resources:
                limits: {cpu: "8", memory: 32Gi, ephemeral-storage: 200Gi}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: cache, emptyDir: {}}
