# quantd on PostgreSQL, NATS and S3 that you provide, with KEDA and NVIDIA's device plugin installed.
# Set the images and settings here, and NATS's monitoring address in scaling.yaml. Then:
#
#     kubectl create secret generic quantd --from-env-file=secrets.env
#     kubectl apply -k deploy/kubernetes
#     kubectl exec deploy/quantd-api -- quantd keys create
#
# secrets.env has QUANTD_DATABASE_URL, QUANTD_QUEUE_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [api.yaml, worker.yaml, scaling.yaml]
images:
  - {name: quantd-cpu, newName: registry.example.com/quantd, newTag: cpu}
  - {name: quantd-gpu, newName: registry.example.com/quantd, newTag: gpu}
configMapGenerator:
  - name: quantd
    literals:
      - QUANTD_STORE_URL=s3://quantd
      - AWS_DEFAULT_REGION=us-east-1
      - QUANTD_LOG_FORMAT=json
