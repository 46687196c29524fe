# For Google Cloud Managed Service for Prometheus.
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: tpuobs
spec:
  selector:
    matchLabels: {tpuobs/scrape: "true"}
  endpoints:
    - {port: tpuobs, interval: 15s}
