# Weights from a claim that every node can mount. The pods make no outside call.
# To change weights, copy them to a new folder and edit `name`. Clients keep sending `servedName`.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: chat
spec:
  model:
    name: /models/Qwen3-8B
    servedName: chat
    volume:
      persistentVolumeClaim: {claimName: models}
