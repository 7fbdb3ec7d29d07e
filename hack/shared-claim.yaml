# A claim on a folder of the host's, for weights. Pods need a claim because the `restricted` Pod
# Security level forbids hostPath volumes. hack/pdserve_dev/release.py fills in the variables.
apiVersion: v1
kind: PersistentVolume
metadata: {name: $name}
spec:
  storageClassName: ""
  claimRef: {name: $name, namespace: default}
  capacity: {storage: 10Gi}
  accessModes: [ReadWriteMany]
  hostPath:
    path: $path
    type: Directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: $name, namespace: default}
spec:
  storageClassName: ""
  volumeName: $name
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
