# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tpuobs
spec:
  selector:
    matchLabels: {tpuobs/scrape: "true"}
  podMetricsEndpoints:
    - {port: tpuobs, interval: 15s}
