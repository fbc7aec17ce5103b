# A whole cluster on one host. It has no default secret, so make three first:
#
#     for name in POSTGRES NATS S3; do echo "${name}_PASSWORD=q$(openssl rand -hex 24)"; done > deploy/.env
#     docker compose -f deploy/compose.cluster.yaml up -d
#     docker compose -f deploy/compose.cluster.yaml exec api quantd keys create

x-quantd: &quantd
  image: ${QUANTD_IMAGE:-quantd:cpu}
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped

x-settings: &settings
  QUANTD_DATABASE_URL: postgres://quantd:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/quantd
  QUANTD_QUEUE_URL: nats://quantd:${NATS_PASSWORD:?set it in deploy/.env}@nats
  QUANTD_STORE_URL: s3://quantd
  QUANTD_LOG_FORMAT: json
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: quantd
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in deploy/.env}

x-check: &check
  interval: 3s
  retries: 40

services:
  migrate:
    <<: *quantd
    build:
      context: ..
      target: cpu
      args: [RUST_IMAGE, RUNTIME_IMAGE]
    command: [migrate]
    environment: *settings
    healthcheck: {disable: true}
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_healthy}

  api:
    <<: *quantd
    pull_policy: ${QUANTD_PULL:-never}
    command: [serve, --workers, "0", --require-keys]
    environment: *settings
    # Each replica takes one port of the range.
    ports: ["${QUANTD_BIND:-127.0.0.1}:${QUANTD_PORTS:-8080-8081}:8080"]
    deploy: {replicas: 2}
    stop_grace_period: 30s
    depends_on: &backends
      migrate: {condition: service_completed_successfully}
      nats: {condition: service_started}
      s3: {condition: service_healthy}

  worker:
    <<: *quantd
    pull_policy: ${QUANTD_PULL:-never}
    command: [worker, --drain-timeout, 10m]
    environment: *settings
    deploy: {replicas: 2}
    stop_grace_period: 11m
    depends_on: *backends

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15}
    environment:
      POSTGRES_USER: quantd
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [postgres:/var/lib/postgresql/data]
    stop_signal: SIGINT
    healthcheck:
      <<: *check
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, quantd]
    restart: unless-stopped

  # It needs no volume: the queue is rebuilt from the database.
  nats:
    image: ${NATS_IMAGE:-nats:2.10}
    command: [--jetstream, --store_dir, /tmp/nats, --user, quantd, --pass, "${NATS_PASSWORD}"]
    restart: unless-stopped

  s3:
    image: ${SEAWEEDFS_IMAGE:-chrislusf/seaweedfs:4.18}
    entrypoint: [weed]
    # Only the S3 port asks for a password, so the others stay inside the container.
    command:
      [server, -dir=/data, -ip=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -volume.max=0,
       -master.volumeSizeLimitMB=1024, -master.raftHashicorp, -master.telemetry=false]
    environment:
      AWS_ACCESS_KEY_ID: quantd
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD}
    volumes: [s3:/data]
    healthcheck:
      <<: *check
      timeout: 20s
      # It also makes the bucket, with every write synced to disk.
      test:
        - CMD-SHELL
        - >-
          printf '%s\n' 'fs.configure -locationPrefix=/buckets/quantd/ -fsync -apply'
          's3.bucket.create -name quantd' s3.bucket.list
          | weed shell -master=127.0.0.1:9333 2>&1 | grep 'quantd.*size:'
    restart: unless-stopped

volumes:
  postgres:
  s3:
