# One container, with its data in a volume:
#
#     docker compose -f deploy/compose.yaml up -d

services:
  quantd:
    image: ${QUANTD_IMAGE:-quantd:cpu}
    build:
      context: ..
      target: cpu
      args: [RUST_IMAGE, RUNTIME_IMAGE]
    environment:
      # Safe only because the port is published on loopback. Make a key before you change that.
      QUANTD_ALLOW_ANONYMOUS: "true"
    ports: ["127.0.0.1:${QUANTD_PORT:-8080}:8080"]
    volumes: [data:/data]
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  data:
