apiVersion: 1
providers:
  - name: tpuobs
    folder: tpuobs
    type: file
    options:
      path: /etc/tpuobs/dashboards
