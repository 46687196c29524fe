# One TPU host, with the sidecar beside the trainer.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {tpuobs/scrape: "true"}
    spec:
      restartPolicy: Never
      serviceAccountName: tpuobs
      terminationGracePeriodSeconds: 120 # for a last checkpoint, and then the sidecar's last upload
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 2x2
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes: # any user may write in an emptyDir, and tpuobs keeps its folders as open
        - {name: tpuobs, emptyDir: {}}
        - {name: tpu-logs, emptyDir: {}}
      initContainers:
        - name: tpuobs
          image: tpuobs-sidecar
          restartPolicy: Always # a native sidecar: it does not keep the pod from completing
          args: [sidecar, --listen, "0.0.0.0:10431"]
          ports:
            - {name: tpuobs, containerPort: 10431}
          envFrom:
            - configMapRef: {name: tpuobs}
          env:
            - {name: TPUOBS_DIR, value: /var/lib/tpuobs}
            - {name: TPU_LOG_DIR, value: /var/log/tpu}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.name"}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: "metadata.namespace"}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: "spec.nodeName"}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: "status.hostIP"}}
            # GKE gives the host agent's address only to containers that ask for TPUs.
            - {name: VBAR_CONTROL_SERVICE_URL, value: "$(NODE_IP):8353"}
          volumeMounts:
            - {name: tpuobs, mountPath: /var/lib/tpuobs}
            - {name: tpu-logs, mountPath: /var/log/tpu}
          resources:
            requests: {cpu: 50m, memory: 320Mi}
            limits: {memory: 640Mi}
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
      containers:
        - name: trainer
          image: tpuobs-trainer
          command: [python, /opt/tpuobs/examples/train.py]
          envFrom:
            - configMapRef: {name: tpuobs}
          env:
            - {name: TPUOBS_DIR, value: /var/lib/tpuobs}
            - {name: TPU_LOG_DIR, value: /var/log/tpu}
            - {name: TPUOBS_SIDECAR, value: "0"}
            - name: JOB_UID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
          volumeMounts:
            - {name: tpuobs, mountPath: /var/lib/tpuobs}
            - {name: tpu-logs, mountPath: /var/log/tpu}
          resources:
            limits: {google.com/tpu: "4"}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
