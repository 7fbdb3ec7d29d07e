# ERNIE 4.5 on stock FastDeploy: 4-bit experts, MTP drafts and the FP8 cache, four GPUs per pod.
# It has not run against the real FastDeploy; see docs/fastdeploy.md. Change what is marked YOURS.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: ernie
spec:
  engine: fastdeploy
  image: registry.example/paddlepaddle/fastdeploy-cuda-12.9:2.5.0 # YOURS
  model:
    name: /models/ERNIE-4.5-300B-A47B-Paddle
    servedName: ernie-4.5
    maxLength: 32768
    quantization: wint8/wint4 # dense layers/experts: what FastDeploy means by wint4 for ERNIE
    volume:
      persistentVolumeClaim: {claimName: weights} # YOURS
  speculative:
    method: mtp
    model: /models/ERNIE-4.5-300B-A47B-Paddle/mtp
  cache:
    dtype: block_wise_fp8
  startupTimeoutSeconds: 3600
  prefill: &role
    replicas: 1
    gpus: 4
    maxSequences: 64
    args: [--gpu-memory-utilization, "0.9"]
    resources:
      requests: {cpu: 16, memory: 256Gi}
      limits: {rdma/hca: 1} # YOURS: the resource that your RDMA device plugin advertises
    podTemplate:
      metadata:
        annotations:
          k8s.v1.cni.cncf.io/networks: rdma # YOURS: a NetworkAttachmentDefinition on those NICs
      spec:
        # RDMA locks memory. Kubernetes gives an added capability only to root, and the user is
        # set for the pod, since the supervisor needs the same one. This takes a namespace at the
        # `privileged` level; on nodes with no limit on locked memory, leave out both settings.
        securityContext: {runAsUser: 0, runAsGroup: 0, runAsNonRoot: false}
        containers:
          - name: runtime
            securityContext:
              capabilities: {add: [IPC_LOCK]}
            env:
              - name: KVCACHE_RDMA_NICS # YOURS: the NIC nearest to each GPU, in the GPUs' order
                value: mlx5_0,mlx5_1,mlx5_2,mlx5_3
  decode: *role
