# Needs no Kubernetes permissions. docs/deploying.md grants its Google roles by Workload Identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tpuobs
