# The split deployment, on a Kafka, a Redis and a bucket that you have. Set the image and the addresses, then:
#
#   kubectl create secret generic dovetail-tokens --from-literal DOVETAIL_ADMIN_TOKEN=...
#   kubectl create secret generic dovetail-store \
#       --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   kubectl apply --kustomize deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [layers.yaml, ballista.yaml]
images:
  - {name: dovetail, newName: registry.example.com/dovetail, newTag: 0.1.0}
configMapGenerator:
  - name: dovetail
    literals:
      - DOVETAIL_KAFKA=kafka:9092
      - DOVETAIL_REDIS=redis://redis:6379
      - DOVETAIL_STORE=s3://your-bucket
      - DOVETAIL_BALLISTA=http://dovetail-scheduler:50050
      - AWS_REGION=us-east-1
