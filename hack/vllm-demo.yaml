# What `make demo-vllm` and the cluster tests run. Its image exists only on the development cluster
# and may hold a private person's build of vLLM, so start from examples/ for a cluster of your own.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: chat
spec:
  engine: vllm
  image: localhost/pdserve/vllm-for-tests:dev
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    maxLength: 2048
  cache:
    size: 128Mi
  router:
    minHandoffChars: 0 # send even the shortest prompt through prefill
  prefill: &role
    replicas: 1
    gpus: 0
    args: [--dtype=float32] # many CPUs only emulate bfloat16, at a fraction of the speed
    resources:
      requests: {cpu: 100m, memory: 2Gi}
    podTemplate:
      spec:
        containers:
          - name: runtime
            env: # both engines share the node, so each takes one thread and one process less
              - {name: VLLM_CPU_OMP_THREADS_BIND, value: nobind}
              - {name: OMP_NUM_THREADS, value: "1"}
              - {name: VLLM_ENABLE_V1_MULTIPROCESSING, value: "0"}
              - {name: UCX_TLS, value: tcp}
  decode: *role
