# A head, CPU workers and an S3 server on one machine. See docs/deploying.md.
name: quantfleet

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key id for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the S3 server}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-ray-node: &ray-node
  <<: *s3-client
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?choose a token for the cluster}

x-quantfleet: &quantfleet
  image: quantfleet:0.1.0
  pull_policy: never # The head's `build` makes it. A public image of that name would not be ours.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway checks keys, so the other servers stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]
    stop_grace_period: 30s
    restart: unless-stopped

  bucket:
    <<: *quantfleet
    command:
      - python
      - -c
      - |
        import boto3, contextlib
        s3 = boto3.client("s3")
        with contextlib.suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket="quantfleet")
    environment:
      <<: *s3-client
      # These retries wait for the server to start.
      AWS_RETRY_MODE: standard
      AWS_MAX_ATTEMPTS: "20"
    depends_on: [s3]

  head:
    <<: *quantfleet
    build:
      context: ../..
      dockerfile: infra/Dockerfile
    # With no CPUs it runs drivers and no tasks. Tensors go through S3, so Ray's object store is small.
    command: >-
      ray start --head --block --port=6379 --dashboard-host=0.0.0.0
      --num-cpus=0 --num-gpus=0 --object-store-memory=268435456
    environment:
      <<: *ray-node
      QUANTFLEET_DEVICE: cpu
    ports: ["127.0.0.1:8265:8265"]
    shm_size: 512mb
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8265"]
      interval: 5s
      start_period: 2m
    depends_on:
      bucket: {condition: service_completed_successfully}
    restart: unless-stopped

  worker:
    <<: *quantfleet
    command: ray start --block --address=head:6379 --object-store-memory=268435456
    environment:
      <<: *ray-node
      HF_TOKEN: # Passed on if it is set. Only gated models need it.
      QUANTFLEET_CACHE_SIZE: ${QUANTFLEET_CACHE_SIZE:-20GB}
    volumes: [/cache] # Anonymous, so that each worker has its own.
    shm_size: 512mb
    deploy:
      replicas: 2
      resources:
        # Ray reads these. Without them, every worker would offer the whole machine.
        limits:
          cpus: ${WORKER_CPUS:-2}
          memory: ${WORKER_MEMORY:-8gb}
    depends_on:
      head: {condition: service_healthy}
    restart: unless-stopped

volumes:
  store:
