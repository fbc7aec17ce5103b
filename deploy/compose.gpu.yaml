# Gives the cluster one worker container with all of the host's GPUs. It needs NVIDIA's container toolkit.
#
#     docker compose -f deploy/compose.cluster.yaml -f deploy/compose.gpu.yaml up -d

services:
  worker:
    image: ${QUANTD_GPU_IMAGE:-quantd:gpu}
    build:
      context: ..
      target: gpu
      args: [RUST_IMAGE, RUNTIME_IMAGE, CUDA_IMAGE]
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
