# The quickstart with drafts from an MTP head. Its KV travels with the rest, scales included.
# `make demo-mtp` fits the head, puts it on the claim `mtp-head`, and applies this.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 2048 # a pod tries its longest step before it turns Ready, which is slow on CPU
    volume:
      persistentVolumeClaim: {claimName: mtp-head}
  speculative:
    method: mtp
    model: /models
    tokens: 1
  cache:
    dtype: block_wise_fp8
    size: 256Mi
  router:
    minHandoffChars: 0 # send even the shortest prompt through prefill
  prefill:
    replicas: 1
    gpus: 0
    resources:
      requests: {cpu: 250m, memory: 1536Mi}
  decode:
    replicas: 1
    gpus: 0
    resources:
      requests: {cpu: 250m, memory: 1536Mi}
