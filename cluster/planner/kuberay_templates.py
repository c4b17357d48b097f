"""The text of a RayService for GKE, for `str.format`."""

RAY_SERVICE = """\
# For `kubectl apply` on GKE. docs/deployment.md has the steps.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: podline-compile-cache
spec:
  accessModes: [ReadWriteMany]  # All hosts of a stage read what its first host compiled.
  storageClassName: standard-rwx
  resources:
    requests: {{storage: 1Ti}}  # This class's smallest size.
---
apiVersion: v1
kind: ServiceAccount  # Grant it the model's bucket.
metadata:
  name: podline
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: podline
spec:
  podSelector: &ours
    matchLabels: {{app: podline}}
  policyTypes: [Ingress]
  ingress:
    - from: [{{podSelector: *ours}}]
    - ports: [{ports}]  # For clients, who need a key, and for KubeRay, which needs a token.
---
apiVersion: cloud.google.com/v1
kind: BackendConfig  # For an Ingress in front of podline-serve-svc.
metadata:
  name: podline
spec:
  timeoutSec: 14400  # It is for a whole answer, and the default would cut each stream after 30 s.
  connectionDraining: {{drainingTimeoutSec: 3600}}
  healthCheck: {{type: HTTP, requestPath: /-/healthz}}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: podline
spec:
  upgradeStrategy:
    type: NewCluster  # With None, KubeRay would ignore a new image.
  serveService:
    metadata:
      name: podline-serve-svc
      annotations: {{cloud.google.com/backend-config: '{{"default": "podline"}}'}}
  serveConfigV2: |
{serve}
  rayClusterConfig:
    rayVersion: {ray}
    authOptions: {{mode: token}}
    # When the head is lost, KubeRay makes another and deploys serveConfigV2 again. The database has the rest.
    # Ray's own fault tolerance would keep no request going, since HAProxy and the engines run on the head.
    headGroupSpec:
      rayStartParams: {{num-cpus: "0", disable-usage-stats: "true"}}
      template:
        metadata:
          labels: &labels {{app: podline}}
          annotations: {{cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}}
        spec:
          serviceAccountName: podline
          containers:
            - name: ray
              image: YOUR-REPOSITORY/podline:YOUR-TAG  # From deploy/Dockerfile. Each build needs a new tag.
              envFrom: &secrets
                - secretRef: {{name: podline}}
              env:  # The head doesn't start without these.
{key}\
                - name: PODLINE_CACHE_KEY  # A key that the head made would go with its pod.
                  valueFrom: {{secretKeyRef: {{name: podline, key: PODLINE_CACHE_KEY}}}}
                - name: PODLINE_DATABASE  # So would the default database. This one is PostgreSQL's URL.
                  valueFrom: {{secretKeyRef: {{name: podline, key: PODLINE_DATABASE}}}}
              ports:
                - {{name: gcs-server, containerPort: 6379}}
                - {{name: dashboard, containerPort: 8265}}
                - {{name: serve, containerPort: {port}}}
{grpc}\
              resources:
                limits: {{cpu: "{cores}", memory: {gib}Gi}}
              volumeMounts:
                - {{name: compile-cache, mountPath: /var/lib/podline, subPath: tenants}}
          volumes:
            - name: compile-cache
              persistentVolumeClaim: {{claimName: podline-compile-cache}}
    workerGroupSpecs:
{groups}"""

API_KEY = """\
                - name: VLLM_API_KEY
                  valueFrom: {secretKeyRef: {name: podline, key: VLLM_API_KEY}}
"""

GRPC_PORT = "                - {{name: serve-grpc, containerPort: {port}}}\n"

WORKER_GROUP = """\
      - groupName: {name}
        replicas: {slices}  # Each is a slice. A roll-out needs no pause, since {spare} of them stand by.
        minReplicas: {slices}
        maxReplicas: {slices}
        numOfHosts: {hosts}
        rayStartParams: {{}}
        template:
          metadata: {{labels: *labels}}
          spec:
            serviceAccountName: podline
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: {accelerator}
              cloud.google.com/gke-tpu-topology: {topology}
{purchase}\
            containers:
              - name: ray
                image: YOUR-REPOSITORY/podline-stage:YOUR-TAG  # With --target stage.
                envFrom: *secrets
                env:  # On SIGTERM Ray drains the node by this deadline. GKE gives a spot pod 15 s.
                  - {{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "15"}}
                resources:
                  limits: {{cpu: "{cores}", memory: {gib}Gi, google.com/tpu: "{chips}"}}
                volumeMounts:
                  - {{name: weights, mountPath: /cache}}
                  - {{name: compile-cache, mountPath: /var/cache/podline}}
            volumes:
              - name: weights
                emptyDir: {{medium: Memory}}  # A TPU host has far more memory than disk.
              - name: compile-cache
                persistentVolumeClaim: {{claimName: podline-compile-cache}}
"""
