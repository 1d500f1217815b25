# Stands in for LangBot's docker/kubernetes.yaml: the names that the kustomization relies on, and what it must remove.
{apiVersion: v1, kind: Namespace, metadata: {name: langbot}}
---
apiVersion: v1
kind: Service
metadata: {name: langbot-box, namespace: langbot}
spec: {selector: {app: langbot-box}, ports: [{port: 5410}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: langbot-box, namespace: langbot}
spec:
  selector: {matchLabels: {app: langbot-box}}
  template:
    metadata: {labels: {app: langbot-box}}
    spec:
      affinity: {podAffinity: {}}
      containers: [{name: langbot-box, image: none}]
      volumes: [{name: docker-sock, hostPath: {path: /none}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: langbot, namespace: langbot}
spec:
  replicas: 0
  selector: {matchLabels: {app: langbot}}
  template:
    metadata: {labels: {app: langbot}}
    spec:
      containers: [{name: langbot, image: none}]
      volumes: [{name: box-root, hostPath: {path: /none}}]
