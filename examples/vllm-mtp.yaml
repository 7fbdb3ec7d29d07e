# MiMo-7B on stock vLLM, with drafts from the MTP layer in its own checkpoint.
# It has not run on GPUs; see docs/vllm.md.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: mimo
spec:
  engine: vllm
  image: vllm/vllm-openai:v0.36.0
  model:
    name: XiaomiMiMo/MiMo-7B-RL
    maxLength: 16384
  speculative:
    method: mtp
    tokens: 1
  prefill: &role
    args: [--trust-remote-code] # the model's config is a class in its repository
    resources:
      requests: {cpu: 4, memory: 32Gi}
  decode: *role
