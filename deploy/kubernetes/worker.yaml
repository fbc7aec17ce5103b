# KEDA sets the number of replicas of both.

apiVersion: apps/v1
kind: Deployment
metadata:
  name: quantd-worker-gpu
spec:
  selector:
    matchLabels: {app: quantd-worker-gpu}
  template:
    metadata:
      labels: {app: quantd-worker-gpu}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: quantd-gpu
          args: [worker, --device, cuda, --drain-timeout, 10m]
          envFrom:
            - configMapRef: {name: quantd}
            - secretRef: {name: quantd}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "4", memory: 4Gi, nvidia.com/gpu: "1"}
            limits: {memory: 8Gi, nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: quantd-worker-cpu
spec:
  selector:
    matchLabels: {app: quantd-worker-cpu}
  template:
    metadata:
      labels: {app: quantd-worker-cpu}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: quantd-cpu
          args: [worker, --device, cpu, --drain-timeout, 10m]
          envFrom:
            - configMapRef: {name: quantd}
            - secretRef: {name: quantd}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "4", memory: 1Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
