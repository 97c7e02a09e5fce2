# 3 masters and 3 nodes. After `make wheel`:
#   export SHARDWELL_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm client status
# The status page is at http://localhost:9003.

x-environment: &environment
  SHARDWELL_TOKEN: ${SHARDWELL_TOKEN:?set it to a long random secret}
  SHARDWELL_TLS: "true"
  SHARDWELL_MASTERS: m1:50051,m2:50051,m3:50051
  SHARDWELL_PEERS: m1:50051,m2:50051,m3:50051
  SHARDWELL_MEMORY: ${SHARDWELL_MEMORY:-1GiB}
  SHARDWELL_HTTP: 0.0.0.0:9003

x-server: &server
  image: ${SHARDWELL_IMAGE:-shardwell}
  environment: *environment
  restart: unless-stopped
  stop_grace_period: 40s
  healthcheck:
    test: [CMD, curl, --fail, --silent, http://127.0.0.1:9003/readyz]
    interval: 3s
    timeout: 5s
    start_period: 30s

services:
  m1:
    <<: *server
    build: {context: .., dockerfile: deploy/Dockerfile, args: {BASE: "${SHARDWELL_BASE:-debian:bookworm-slim}"}}
    command: master --listen 0.0.0.0:50051 --advertise m1
    volumes: ["m1:/var/lib/shardwell"]
    ports: ["127.0.0.1:9003:9003"]
  m2:
    <<: *server
    depends_on: [m1]
    command: master --listen 0.0.0.0:50051 --advertise m2
    volumes: ["m2:/var/lib/shardwell"]
  m3:
    <<: *server
    depends_on: [m1]
    command: master --listen 0.0.0.0:50051 --advertise m3
    volumes: ["m3:/var/lib/shardwell"]

  # Nodes stop first, since they need the masters to drain.
  n1:
    <<: *server
    depends_on: [m1, m2, m3]
    command: node --listen 0.0.0.0:50060 --advertise n1 --name n1
  n2:
    <<: *server
    depends_on: [m1, m2, m3]
    command: node --listen 0.0.0.0:50060 --advertise n2 --name n2
  n3:
    <<: *server
    depends_on: [m1, m2, m3]
    command: node --listen 0.0.0.0:50060 --advertise n3 --name n3

  client:
    image: ${SHARDWELL_IMAGE:-shardwell}
    environment: *environment
    profiles: [tools]

volumes:
  m1:
  m2:
  m3:
