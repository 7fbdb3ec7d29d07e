# Qwen3-32B on stock vLLM. Prefill splits the model over two GPUs, and decode over four.
# It has not run on GPUs; see docs/vllm.md, which also says how to add RDMA.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: qwen
spec:
  engine: vllm
  image: vllm/vllm-openai:v0.36.0
  model:
    name: Qwen/Qwen3-32B
    maxLength: 32768
  cache:
    dtype: fp8
  startupTimeoutSeconds: 3600
  prefill:
    replicas: 2
    gpus: 2
    # Both roles read each request, so they need the same parsers.
    args: &parsers [--reasoning-parser=qwen3, --enable-auto-tool-choice, --tool-call-parser=hermes]
    resources:
      requests: {cpu: 8, memory: 64Gi}
  decode:
    replicas: 1
    gpus: 4
    maxSequences: 256
    args: *parsers
    resources:
      requests: {cpu: 16, memory: 96Gi}
