services:
  rankpulse: &server
    build: .
    restart: unless-stopped
    environment:
      RANKPULSE_DB: postgresql://rankpulse@postgres/rankpulse
      PGPASSWORD: ${POSTGRES_PASSWORD:-rankpulse}
      RANKPULSE_PUBLIC_URL: ${RANKPULSE_PUBLIC_URL:-http://127.0.0.1:8600}
      RANKPULSE_SLACK_WEBHOOK: ${RANKPULSE_SLACK_WEBHOOK:-}
      RANKPULSE_NO_AUTH: ${RANKPULSE_NO_AUTH:-}
    ports:
      # Set RANKPULSE_PUBLISH=0.0.0.0 to let other hosts report. The first start logs the tokens.
      - "${RANKPULSE_PUBLISH:-127.0.0.1}:8600:8600"
    depends_on:
      postgres:
        condition: service_healthy

  # `docker compose --profile replicas up` adds a second server, and a proxy for both on port 8680.
  second:
    <<: *server
    profiles: [replicas]
    ports: []

  proxy:
    image: nginx:stable-alpine
    profiles: [replicas]
    restart: unless-stopped
    volumes:
      - ./examples/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - "${RANKPULSE_PUBLISH:-127.0.0.1}:8680:8680"
    depends_on:
      rankpulse:
        condition: service_healthy
      second:
        condition: service_healthy

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: rankpulse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-rankpulse}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while it first initialises, Postgres answers only on its socket.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=rankpulse"]
      interval: 5s
      timeout: 3s
      retries: 12

volumes:
  postgres:
