# All that differs between sites is here: where your images are, and where runs go.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service-account.yaml]
images:
  - {name: tpuobs-sidecar, newName: tpuobs-sidecar, newTag: "0.1.0"}
  - {name: tpuobs-trainer, newName: tpuobs-trainer, newTag: "0.1.0"}
configMapGenerator:
  - name: tpuobs
    options: {disableNameSuffixHash: true} # kustomize cannot follow a name into a custom resource
    literals:
      - TPUOBS_STORE= # such as gs://my-bucket/runs; without one, a run goes when its pod does
      - TPUOBS_EXPORT=prometheus
