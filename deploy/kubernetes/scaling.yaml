# One worker for every two unfinished jobs, and none when there are none. A running job's message
# counts towards its consumer's lag, so a busy worker is not taken for an idle one.

apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: quantd-worker-gpu
spec:
  scaleTargetRef: {name: quantd-worker-gpu}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 300
  triggers:
    - type: nats-jetstream
      metadata: &queue
        natsServerMonitoringEndpoint: nats.nats.svc.cluster.local:8222
        account: $G
        stream: quantd
        lagThreshold: "2"
        consumer: auto-high
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: auto-normal}}
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: auto-low}}
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: cuda-high}}
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: cuda-normal}}
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: cuda-low}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: quantd-worker-cpu
spec:
  scaleTargetRef: {name: quantd-worker-cpu}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 300
  triggers:
    - type: nats-jetstream
      metadata: &queue
        natsServerMonitoringEndpoint: nats.nats.svc.cluster.local:8222
        account: $G
        stream: quantd
        lagThreshold: "2"
        consumer: cpu-high
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: cpu-normal}}
    - {type: nats-jetstream, metadata: {<<: *queue, consumer: cpu-low}}
