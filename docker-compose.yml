# cp config/.env.example .env, set a model and REDRAFT_API_TOKEN there, then:
#   docker compose up --scale worker=3
name: redraft

x-redraft: &redraft
  build: .
  init: true
  restart: unless-stopped
  # So that a model server on the host has this name on Linux too.
  extra_hosts: ["host.docker.internal:host-gateway"]
  env_file:
    - path: .env
      required: false
  depends_on:
    redis:
      condition: service_healthy
    postgres:
      condition: service_healthy

x-environment: &environment
  REDRAFT_REDIS_URL: redis://redis:6379/0
  REDRAFT_DATABASE_URL: postgresql://redraft:${POSTGRES_PASSWORD:-redraft}@postgres:5432/postgres
  REDRAFT_LOG_FORMAT: json

x-health: &health
  interval: 10s
  timeout: 8s
  start_period: 20s

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, /app/config/redis.conf, --dir, /data, --port, "6379", --bind, 0.0.0.0, --protected-mode, "no"]
    restart: unless-stopped
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes:
      - redis:/data
      - ./config/redis.conf:/app/config/redis.conf:ro
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  postgres:
    image: postgres:17-alpine
    command: [postgres, -p, "5432"]
    restart: unless-stopped
    environment:
      POSTGRES_USER: redraft
      POSTGRES_DB: postgres
      # Its port is on loopback only. Before you publish it further, set this in .env.
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-redraft}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, -q, -h, 127.0.0.1, -p, "5432"]

  worker:
    <<: *redraft
    command: [redraft, worker, --app, "workers.app:app"]
    environment: *environment
    # The drain takes up to 25 s (REDRAFT_DRAIN_SECONDS), and handing the rest back a few more.
    stop_grace_period: 40s
    volumes:
      - out:/app/out
    healthcheck:
      <<: *health
      test: [CMD, redraft, health]

  flower:
    <<: *redraft
    command: [redraft, flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      # Its port is on loopback only. Before you publish it further, set FLOWER_BASIC_AUTH.
      FLOWER_UNAUTHENTICATED_API: "true"
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    healthcheck:
      <<: *health
      test: [CMD, redraft, health, "http://127.0.0.1:5555/healthcheck"]

  console:
    <<: *redraft
    command: [redraft, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      REDRAFT_API_TOKEN: ${REDRAFT_API_TOKEN:?Set REDRAFT_API_TOKEN in .env}
      REDRAFT_FLOWER_URL: http://127.0.0.1:${FLOWER_PORT:-5555}
    ports: ["127.0.0.1:${CONSOLE_PORT:-8000}:8000"]
    healthcheck:
      <<: *health
      test: [CMD, redraft, health, "http://127.0.0.1:8000/health"]

volumes:
  redis:
  postgres:
  out:
