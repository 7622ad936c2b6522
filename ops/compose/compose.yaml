name: fairqueue

x-app: &app
  build:
    context: ../..
    dockerfile: ops/compose/Dockerfile
  environment:
    REDIS_URL: redis://redis:6379/0
    POLICY_FILE: /policy/fairqueue.toml
  # The folder and not the file, so that an editor's save is seen, and the policy reloads.
  volumes:
    - ../../workers:/policy:ro
  depends_on:
    - redis
  restart: unless-stopped
  # Longer than the longest task, for the warm shutdown.
  stop_grace_period: 5m

services:
  redis:
    image: redis:7
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    restart: unless-stopped

  urgent:
    <<: *app
    command: [worker, --concurrency, "4", --loglevel, INFO]

  patient:
    <<: *app
    command: [worker, bulk, --loglevel, INFO]

  exporter:
    <<: *app
    command: [exporter, --bind, 0.0.0.0, --port, "9818"]

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:11.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/fairqueue.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/fairqueue.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/fairqueue.json:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  redis:
