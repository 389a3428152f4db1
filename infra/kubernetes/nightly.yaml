apiVersion: v1
kind: ConfigMap
metadata:
  name: quantfleet-nightly
data:
  nightly.yaml: |
    models:
      - HuggingFaceTB/SmolLM2-135M-Instruct
      - HuggingFaceTB/SmolLM2-360M-Instruct
    variants: [Q4_K_M, Q6_K, Q8_0, NVFP4]
---
# Not KubeRay's RayCronJob, which has no concurrency policy and replays every missed run.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: quantfleet-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 14400
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      backoffLimit: 0 # The driver retries lost tasks, and outlives this pod: a new pod would add a second job.
      activeDeadlineSeconds: 82800 # Or one stuck run would hold up every later one.
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: submit
              image: quantfleet:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              command:
                - quantfleet
                - submit
                - nightly
                - /etc/quantfleet/nightly.yaml
                - --address
                - http://quantfleet-head-svc:8265
                - --store
                - s3://example-bucket/store
              # The client plans, so it reads the Hub and the store itself.
              envFrom:
                - secretRef: {name: quantfleet-s3}
                - secretRef: {name: quantfleet-hub, optional: true}
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: quantfleet-token, key: auth_token}
              resources:
                limits: {cpu: "1", memory: 4Gi}
              volumeMounts:
                - {name: nightly, mountPath: /etc/quantfleet, readOnly: true}
          volumes:
            - name: nightly
              configMap: {name: quantfleet-nightly}
