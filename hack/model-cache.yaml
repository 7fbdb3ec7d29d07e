# The weights that the host downloaded. Pods mount a claim, since the `restricted` Pod Security
# level forbids a hostPath volume of their own. hack/pdserve_dev/release.py fills in the path.
apiVersion: v1
kind: PersistentVolume
metadata: {name: model-cache}
spec:
  storageClassName: ""
  claimRef: {name: model-cache, namespace: default}
  capacity: {storage: 10Gi}
  accessModes: [ReadWriteMany]
  hostPath:
    path: $path
    type: Directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: model-cache, namespace: default}
spec:
  storageClassName: ""
  volumeName: model-cache
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
