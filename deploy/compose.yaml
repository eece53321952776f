# The split deployment on one machine, to try it out: its Kafka, Redis and MinIO are single nodes.
#
#   export DOVETAIL_ADMIN_TOKEN=... AWS_SECRET_ACCESS_KEY=...    (eight characters or more)
#   docker compose --file deploy/compose.yaml up --build
name: dovetail

x-store: &store
  DOVETAIL_STORE: s3://dovetail
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: dovetail
  AWS_SECRET_ACCESS_KEY: &secret ${AWS_SECRET_ACCESS_KEY:?choose a password for MinIO}

x-dovetail: &dovetail
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped

x-layer: &layer
  <<: *dovetail
  environment:
    <<: *store
    DOVETAIL_ADMIN_TOKEN: ${DOVETAIL_ADMIN_TOKEN:?choose a token}
    DOVETAIL_KAFKA: kafka:9092
    DOVETAIL_REDIS: redis://redis:6379
    DOVETAIL_BALLISTA: http://scheduler:50050
  depends_on:
    kafka: {condition: service_healthy}
    redis: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

services:
  serving:
    <<: *layer
    command: [serve, --roles, serving]
    ports: ["127.0.0.1:7878:7878"]

  # They share the partitions and the lanes.
  speed:
    <<: *layer
    command: [serve, --roles, speed]
    deploy: {replicas: 2}

  batch:
    <<: *layer
    command: [serve, --roles, batch]

  scheduler:
    <<: *dovetail
    command: [cluster, scheduler, --listen, "0.0.0.0:50050", --allow-unauthenticated]

  executor:
    <<: *dovetail
    command: [cluster, executor, --listen, "0.0.0.0:50051", --allow-unauthenticated, --ballista, "http://scheduler:50050"]
    environment: *store
    deploy: {replicas: 2}
    depends_on:
      bucket: {condition: service_completed_successfully}

  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_NUM_PARTITIONS: 8
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:9092"]
      interval: 10s
      retries: 12

  # Deltas are rebuilt from the log, so Redis keeps nothing on disk.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  minio:
    # MinIO publishes no images any more. This is Chainguard's build, which has no tags for versions.
    image: &minio cgr.dev/chainguard/minio:latest
    # The volume belongs to root.
    user: "0:0"
    restart: unless-stopped
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: dovetail
      MINIO_ROOT_PASSWORD: *secret
    volumes: ["minio:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s

  bucket:
    image: *minio
    user: "0:0"
    entrypoint: [sh, -c]
    command: ['mc alias set store http://minio:9000 dovetail "$$SECRET" && mc mb --ignore-existing store/dovetail']
    environment:
      SECRET: *secret
    depends_on:
      minio: {condition: service_healthy}

volumes:
  kafka:
  minio:
