# One worker for each unfinished job, and none when there are none. A running job counts too, so no
# busy worker is scaled away while jobs wait. The formula adds the triggers up, of which KEDA would
# take only the largest. While NATS is away, the workers stay, and one runs at the least.
# This needs KEDA 2.17 or later.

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
  fallback: {failureThreshold: 3, replicas: 1, behavior: currentReplicasIfHigher}
  advanced:
    scalingModifiers:
      formula: auto_high + auto_normal + auto_low + cuda_high + cuda_normal + cuda_low
      target: "1"
  triggers:
    - type: nats-jetstream
      name: auto_high
      metadata: &queue
        natsServerMonitoringEndpoint: nats.nats.svc.cluster.local:8222
        account: $G
        stream: quantd
        lagThreshold: "1"
        consumer: auto-high
    - {type: nats-jetstream, name: auto_normal, metadata: {<<: *queue, consumer: auto-normal}}
    - {type: nats-jetstream, name: auto_low, metadata: {<<: *queue, consumer: auto-low}}
    - {type: nats-jetstream, name: cuda_high, metadata: {<<: *queue, consumer: cuda-high}}
    - {type: nats-jetstream, name: cuda_normal, metadata: {<<: *queue, consumer: cuda-normal}}
    - {type: nats-jetstream, name: cuda_low, metadata: {<<: *queue, consumer: cuda-low}}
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
  fallback: {failureThreshold: 3, replicas: 1, behavior: currentReplicasIfHigher}
  advanced:
    scalingModifiers:
      formula: cpu_high + cpu_normal + cpu_low
      target: "1"
  triggers:
    - type: nats-jetstream
      name: cpu_high
      metadata: &queue
        natsServerMonitoringEndpoint: nats.nats.svc.cluster.local:8222
        account: $G
        stream: quantd
        lagThreshold: "1"
        consumer: cpu-high
    - {type: nats-jetstream, name: cpu_normal, metadata: {<<: *queue, consumer: cpu-normal}}
    - {type: nats-jetstream, name: cpu_low, metadata: {<<: *queue, consumer: cpu-low}}
