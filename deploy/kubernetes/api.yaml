apiVersion: apps/v1
kind: Deployment
metadata:
  name: quantd-api
spec:
  replicas: 2
  selector:
    matchLabels: {app: quantd-api}
  template:
    metadata:
      labels: {app: quantd-api}
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service would set variables that begin with QUANTD_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: migrate
          image: quantd-cpu
          args: [migrate]
          envFrom: &settings
            - configMapRef: {name: quantd}
            - secretRef: {name: quantd}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: api
          image: quantd-cpu
          args: [serve, --workers, "0", --require-keys]
          envFrom: *settings
          securityContext: *restricted
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          lifecycle:
            # The Service stops sending requests before the process stops taking them.
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: quantd
spec:
  selector: {app: quantd-api}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: quantd-api
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: quantd-api}
