# Add this after compose.yaml to compute on NVIDIA GPUs. It needs the NVIDIA Container Toolkit.
services:
  head:
    environment:
      QUANTFLEET_DEVICE: cuda
      QUANTFLEET_GPU_MEMORY: ${QUANTFLEET_GPU_MEMORY:-24GB}

  worker:
    deploy:
      replicas: 1 # A second would be given the same GPUs, and Ray would count them twice.
      resources:
        limits:
          cpus: ${WORKER_CPUS:-8}
          memory: ${WORKER_MEMORY:-32gb}
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
