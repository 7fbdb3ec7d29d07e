# A small chat model on CPU: one pod computes each prompt, and another generates the answer.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 2048 # a pod tries its longest step before it turns Ready, which is slow on CPU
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
