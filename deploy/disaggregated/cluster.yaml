# For `ray up`, run from the root of a Podline checkout. docs/deployment.md has the steps.
cluster_name: podline-disaggregated

provider:
  type: external
  module: podline.cluster.gcp.NodeProvider  # Ray's own for Google Cloud, which also deletes lost slices.
  project_id: YOUR-PROJECT-ID
  availability_zone: us-east5-b
  region: any  # Since each node names its network, Ray uses this only in the SSH key's name.

auth:
  ssh_user: ubuntu
auth_mode: token

max_workers: 8
upscaling_speed: 100  # All that is needed, at once.
idle_timeout_minutes: 10  # A slice is idle while its replica waits for the others.
head_node_type: head

# One worker is a whole slice. Its resources are those of each of its hosts.
# Without a serviceAccount here it runs as podline-workers, which can use the project's buckets.
available_node_types:
  head:  # It runs the controller, the engines and the ingresses, which must outlive any slice.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-16
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
      networkInterfaces:
        - network: global/networks/default
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
  v6e-16:
    min_workers: 3
    max_workers: 8  # This includes those that a roll-out buys for a while.
    resources: {TPU: 4}
    node_config:
      acceleratorType: v6e-16
      runtimeVersion: v2-alpha-tpuv6e
      networkConfig: {network: default, enableExternalIps: true}
      schedulingConfig:
        spot: true

# Named one by one, because Ray reads every file under a mount, and would read all of .venv.
file_mounts:
  ~/podline/cluster: cluster
  ~/podline/kernels: kernels
  ~/podline/runner: runner
  ~/podline/workers: workers
  ~/podline/README.md: README.md
  ~/podline/pyproject.toml: pyproject.toml
  ~/podline/requirements.txt: requirements.txt
  ~/podline/setup.py: setup.py
  # (umask 077; declare -p HF_TOKEN VLLM_API_KEY > ~/.podline.env)
  ~/.podline.env: ~/.podline.env
rsync_exclude: [__pycache__, "*.so"]
rsync_filter: []
cluster_synced_files: []
file_mounts_sync_continuously: false
docker: {}

initialization_commands:
  # A new VM's own updates hold apt's locks for a while.
  - >-
    for try in $(seq 60); do sudo apt-get update -q && sudo DEBIAN_FRONTEND=noninteractive
    apt-get install -qy python3-pip nfs-kernel-server && exit; sleep 10; done; exit 1
  - sudo install -d -o "$USER" /var/cache/podline /mnt/weights

setup_commands:
  - python3 -m pip install --upgrade --target ~/podline/.tools uv==0.13.15
  - cd ~/podline && .tools/bin/uv venv --allow-existing --python 3.12 .venv
  # A host with chips gets only what a stage imports.
  - >-
    cd ~/podline && rm -rf build && install=".tools/bin/uv pip install --python .venv --compile-bytecode
    --constraints requirements.txt --reinstall-package podline" &&
    if ls /dev/vfio/[0-9]* || ls /dev/accel*; then $install --group stage --group tpu && $install --no-deps .;
    else $install '.[tpu,gcp]'; fi
  - grep -q podline/.venv ~/.bashrc || echo 'PATH=~/podline/.venv/bin:$PATH' >> ~/.bashrc

# The compile cache lives on the head, where it outlasts any slice and all hosts of a stage can read it.
head_setup_commands:
  - echo "/var/cache/podline 10.0.0.0/8(rw,all_squash,anonuid=$UID,no_subtree_check)" | sudo tee /etc/exports
  - sudo exportfs -ra

worker_setup_commands: []

# Ray's first autoscaler is used because the second counts each host of a slice as a worker.
# By default it would end for good at the sixth error that Google's API ever gives it.
head_start_ray_commands:
  # Before any slice is bought. A server with `no-api-key: true` does without this command.
  - source ~/.podline.env; test "$VLLM_API_KEY" || { echo 'Save a VLLM_API_KEY in ~/.podline.env.'; exit 1; }
  - ray stop
  - >-
    ulimit -n 65536; set -a; source ~/.podline.env;
    HF_HUB_CACHE=/mnt/weights RAY_USAGE_STATS_ENABLED=0 RAY_enable_autoscaler_v2=0
    AUTOSCALER_MAX_LAUNCH_BATCH=8 AUTOSCALER_MAX_CONCURRENT_LAUNCHES=8
    AUTOSCALER_MAX_NUM_FAILURES=inf ray start --head --port=6379 --num-cpus=0 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

# Mounts and settings are made here, since a host that has rebooted runs only these commands again.
worker_start_ray_commands:
  - ray stop
  # A host that has been drained for maintenance stays out. The autoscaler then replaces its slice.
  - >-
    ! curl -sm 5 -H 'Metadata-Flavor: Google'
    "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/maintenance-event"
    | grep TERMINATE
  - mountpoint -q /var/cache/podline || sudo mount -t nfs "$RAY_HEAD_IP:/var/cache/podline" /var/cache/podline
  # A TPU host has far more memory than disk.
  - mountpoint -q /mnt/weights || sudo mount -t tmpfs weights /mnt/weights
  - echo always | sudo tee /sys/kernel/mm/transparent_hugepage/enabled
  - >-
    ulimit -n 65536; set -a; source ~/.podline.env;
    HF_HUB_CACHE=/mnt/weights RAY_USAGE_STATS_ENABLED=0
    ray start --address="$RAY_HEAD_IP:6379" $(hash vllm || echo --labels=podline/runs=stages)
