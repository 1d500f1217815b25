# Workspaces and skills. LangBot and the daemon both mount this claim, and no sandbox does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: langbot-box, namespace: langbot}
spec:
  accessModes: [ReadWriteMany] # ReadWriteOnce is enough on a single node
  resources: {requests: {storage: 10Gi}}
---
# With these records, the daemon's next pod takes the sessions over.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: langbox-state, namespace: langbot}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 10Gi}}
