# Gives the four clients the host's GPUs, which they then use. It needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f docker/gpu.yml up --build

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  site-0: *gpu
  site-1: *gpu
  site-2: *gpu
  site-3: *gpu
