# Llama-3.3-70B as a pipeline of two v6e-16 slices on GKE. docs/deployment.md has the steps.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: podline-compile-cache
spec:
  accessModes: [ReadWriteMany]  # All hosts of a stage read what its first host compiled.
  storageClassName: standard-rwx
  resources:
    requests: {storage: 1Ti}  # This class's smallest size.
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: podline
spec:
  upgradeStrategy:
    type: None  # An upgrade without downtime would need a second set of slices.
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8000}
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_HAPROXY_MAXCONN: "0"
          RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "14400"
          RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS: "4096"
          RAY_SERVE_HAPROXY_METRICS_ENABLED: "0"
    applications:
      - name: podline
        import_path: podline.cluster.application:build_app
        args:
          model: meta-llama/Llama-3.3-70B-Instruct
          max-model-len: 32768
          pipeline-parallel-size: 2
          tpu: v6e-16
          placement-timeout: 1800
          compile-cache: /var/cache/podline/xla
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray
              image: YOUR-REPOSITORY/podline:latest  # Built from deploy/Dockerfile.
              envFrom: &secrets
                - secretRef: {name: podline}  # HF_TOKEN and VLLM_API_KEY
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: v6e-16
        replicas: 2  # Each is a slice.
        minReplicas: 2
        maxReplicas: 2
        numOfHosts: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 4x4
            containers:
              - name: ray
                image: YOUR-REPOSITORY/podline-stage:latest  # With --target stage.
                envFrom: *secrets
                resources:
                  limits: {cpu: "100", memory: 400Gi, google.com/tpu: "4"}
                volumeMounts:
                  - {name: weights, mountPath: /cache}
                  - {name: compile-cache, mountPath: /var/cache/podline}
            volumes:
              - name: weights
                emptyDir: {medium: Memory}  # A TPU host has far more memory than disk.
              - name: compile-cache
                persistentVolumeClaim: {claimName: podline-compile-cache}
