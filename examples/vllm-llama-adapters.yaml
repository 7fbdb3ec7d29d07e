# Llama 3.1 8B on stock vLLM, with two LoRA adapters. Clients send `llama`, `sql` or `support` as
# `model`. It has not run on GPUs; see docs/vllm.md. Change what is marked YOURS.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: llama
spec:
  engine: vllm
  image: vllm/vllm-openai:v0.36.0
  model:
    name: meta-llama/Llama-3.1-8B-Instruct
    servedName: llama
    maxLength: 16384
    tokenSecret: {name: hub} # kubectl create secret generic hub --from-literal=token=YOURS
    adapters:
      - {name: sql, path: your-org/llama-sql-lora} # YOURS: on the Hub
      - {name: support, path: /models/support-lora} # YOURS: on the volume
    volume:
      persistentVolumeClaim: {claimName: adapters} # YOURS
  prefill: &role
    # The rank must be at least that of each adapter. With --max-loras, both can share a batch.
    args: [--max-lora-rank=64, --max-loras=2]
    resources:
      requests: {cpu: 4, memory: 32Gi}
  decode: *role
