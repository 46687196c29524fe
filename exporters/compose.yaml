# The sidecar, Prometheus and Grafana on one TPU VM, all on loopback.
# They use the host's network, because libtpu serves its metrics on localhost.
services:
  sidecar:
    build: {context: .., dockerfile: exporters/Dockerfile}
    command: [sidecar]
    network_mode: host
    restart: unless-stopped
    read_only: true
    user: "${TRAINER_UID:-1000}" # whoever runs the training, and so owns the journals
    environment:
      TPUOBS_STORE: ${TPUOBS_STORE:-}
    volumes:
      - ${TPUOBS_DIR:-~/.local/share/tpuobs}:/var/lib/tpuobs
      # All of /tmp, since Docker would create a missing tpu_logs that the trainer cannot write.
      - /tmp:/tmp:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    network_mode: host
    restart: unless-stopped
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.2.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/tpuobs/dashboards/fleet.json
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/tpuobs/dashboards:ro

volumes:
  prometheus:
