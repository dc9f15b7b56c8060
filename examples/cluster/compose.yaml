# Three brokers on PostgreSQL, behind HAProxy. This file has not been run; the tests use the same settings without
# containers. It shows the parts on one machine, so it does not survive the loss of that machine.
#
# Put your certificate chain and its key into tls.pem in this folder, and these into a file named .env:
#   NEXUS_DOMAIN=nexus.example.com
#   POSTGRES_PASSWORD=the output of: openssl rand -hex 24
# Then:
#   docker compose up --detach
#   docker compose exec nexusd1 nexusd admin init
#   docker compose exec nexusd1 nexusd cluster list
name: nexusd-cluster

x-environment: &environment
  NEXUS_PUBLIC_URL: https://${NEXUS_DOMAIN:?set it to the name that points at this server}
  NEXUS_LISTEN: ":18777"
  NEXUS_TRUSTED_PROXIES: 172.29.77.2
  NEXUS_DATABASE_URL: postgres://nexusd:${POSTGRES_PASSWORD:?make one up}@postgres/nexusd
  # The first broker makes the key. On separate machines, copy it to each.
  NEXUS_SEALING_KEY_FILE: /data/sealing.key

x-broker: &broker
  build: ../..
  restart: unless-stopped
  depends_on:
    postgres:
      condition: service_healthy
  volumes:
    - data:/data
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  # Running calls get 20 s to finish.
  stop_grace_period: 40s

services:
  nexusd1:
    <<: *broker
    environment:
      <<: *environment
      NEXUS_DATA_DIR: /data/nexusd1
      NEXUS_PEER_URL: https://nexusd1:7443
  nexusd2:
    <<: *broker
    environment:
      <<: *environment
      NEXUS_DATA_DIR: /data/nexusd2
      NEXUS_PEER_URL: https://nexusd2:7443
  nexusd3:
    <<: *broker
    environment:
      <<: *environment
      NEXUS_DATA_DIR: /data/nexusd3
      NEXUS_PEER_URL: https://nexusd3:7443

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: nexusd
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=nexusd]
      interval: 2s
      retries: 30

  haproxy:
    image: haproxy:lts
    restart: unless-stopped
    user: root # to read the key; haproxy.cfg then names another user
    ports:
      - "443:443"
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
      - ./tls.pem:/etc/haproxy/tls.pem:ro
    networks:
      default:
        ipv4_address: 172.29.77.2

networks:
  default:
    ipam:
      config:
        - subnet: 172.29.77.0/24
          ip_range: 172.29.77.128/25

volumes:
  data:
  postgres:
