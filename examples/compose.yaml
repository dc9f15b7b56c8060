# A broker that gets its own certificate. In this folder:
#   NEXUS_DOMAIN=nexus.example.com docker compose up --detach
# or keep the variable in a file named .env. Then:
#   docker compose exec nexusd nexusd admin init
#   docker compose exec nexusd nexusd pair
name: nexusd
services:
  nexusd:
    build: ..
    image: nexusd
    restart: unless-stopped
    environment:
      NEXUS_DOMAIN: ${NEXUS_DOMAIN:?set it to the name that points at this server}
    ports:
      - "80:80"
      - "443:443"
      - "443:443/udp"
    volumes:
      - data:/data
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    sysctls:
      net.ipv4.ip_unprivileged_port_start: 0
    init: true
    # Running calls get 20 s to finish.
    stop_grace_period: 30s
volumes:
  data:
