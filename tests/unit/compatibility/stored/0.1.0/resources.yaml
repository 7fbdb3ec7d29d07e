# Resources of release 0.1.0, with its defaults filled in. Never edit this file.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata: {name: plain, namespace: default}
spec:
  model: {name: org/model}
  engine: builtin
  prefill:
    replicas: 1
    gpus: 1
    resources:
      requests: {}
      limits: {}
    maxSequences: 32
    args: []
    podTemplate:
      metadata:
        labels: {}
        annotations: {}
      spec: {}
  decode:
    replicas: 1
    gpus: 1
    resources:
      requests: {}
      limits: {}
    maxSequences: 32
    args: []
    podTemplate:
      metadata:
        labels: {}
        annotations: {}
      spec: {}
  cache: {dtype: auto, blockSize: 16}
  transfer: {}
  router:
    replicas: 1
    resources:
      requests: {}
      limits: {}
    podTemplate:
      metadata:
        labels: {}
        annotations: {}
      spec: {}
    minHandoffChars: 64
    service:
      type: ClusterIP
      annotations: {}
  startupTimeoutSeconds: 1800
  drainTimeoutSeconds: 300
  rollout: {maxSurge: 1, maxUnavailable: 0}
status: {observedGeneration: 1, reason: Serving, message: 'http://plain.default:8000/v1', revision: fec0605370}
---
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata: {name: every-field, namespace: default}
spec:
  model:
    name: org/model
    revision: v2
    servedName: chat
    maxLength: 4096
    tokenSecret: {name: hub, key: read}
    volume:
      persistentVolumeClaim: {claimName: heads}
  engine: builtin
  image: registry.example.com/runtime:0.1.0
  prefill:
    replicas: 2
    gpus: 0
    resources:
      requests: {cpu: 2, memory: 8Gi}
      limits: {memory: 16Gi}
    maxSequences: 8
    args: [--threads, '2']
    podTemplate:
      metadata:
        labels: {team: a}
        annotations: {example.com/owner: search}
      spec: {priorityClassName: high}
  decode:
    replicas: 3
    gpus: 0
    resources:
      requests: {cpu: 2, memory: 8Gi}
      limits: {memory: 16Gi}
    maxSequences: 64
    args: [--prefix-cache=false]
    podTemplate:
      metadata:
        labels: {team: a}
        annotations: {example.com/owner: search}
      spec: {priorityClassName: high}
  cache: {dtype: block_wise_fp8, blockSize: 32, size: 2Gi}
  speculative: {method: mtp, model: /models/head, tokens: 2}
  transfer: {backend: nixl}
  router:
    replicas: 2
    resources:
      requests: {cpu: 2, memory: 8Gi}
      limits: {memory: 16Gi}
    podTemplate:
      metadata:
        labels: {team: a}
        annotations: {example.com/owner: search}
      spec: {priorityClassName: high}
    minHandoffChars: 0
    service:
      type: NodePort
      annotations: {example.com/internal: 'true'}
    apiKeySecret: {name: keys, key: all}
  startupTimeoutSeconds: 600
  drainTimeoutSeconds: 60
  rollout: {maxSurge: 25%, maxUnavailable: 1, restartedAt: '2026-12-01T00:00:00Z'}
status:
  observedGeneration: 1
  reason: Serving
  message: http://every-field.default:8000/v1
  revision: 9ce05124c3
  pendingDefaults: [nodeSelector]
  prefill: {replicas: 2, readyReplicas: 2, updatedReplicas: 2, summary: 2/2}
  decode: {replicas: 3, readyReplicas: 3, updatedReplicas: 3, summary: 3/3}
  router: {replicas: 2, readyReplicas: 2, updatedReplicas: 2, summary: 2/2}
  conditions:
  - {type: Ready, status: 'True', reason: Serving, message: 'http://every-field.default:8000/v1', observedGeneration: 1,
    lastTransitionTime: '2026-12-01T00:05:00Z'}
---
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata: {name: stock, namespace: default}
spec:
  model:
    name: /models/ernie
    quantization: wint8/wint4
    volume:
      persistentVolumeClaim: {claimName: weights}
  engine: fastdeploy
  image: registry.example.com/fastdeploy:2.5
  prefill:
    replicas: 1
    gpus: 4
    resources:
      requests: {}
      limits: {}
    maxSequences: 32
    args: []
    podTemplate:
      metadata:
        labels: {}
        annotations: {}
      spec: {}
  decode:
    replicas: 1
    gpus: 4
    resources:
      requests: {}
      limits: {}
    maxSequences: 32
    args: []
    podTemplate:
      metadata:
        labels: {}
        annotations: {}
      spec: {}
  cache: {dtype: auto, blockSize: 16}
  transfer: {backend: rdma}
  router:
    replicas: 1
    resources:
      requests: {}
      limits: {}
    podTemplate:
      metadata:
        labels: {}
        annotations: {}
      spec: {}
    minHandoffChars: 64
    service:
      type: ClusterIP
      annotations: {}
  startupTimeoutSeconds: 1800
  drainTimeoutSeconds: 300
  rollout: {maxSurge: 1, maxUnavailable: 0}
status: {observedGeneration: 1, reason: Serving, message: 'http://stock.default:8000/v1', revision: 85cfc06dd5}
---
apiVersion: pdserve.dev/v1alpha1
kind: PDScaler
metadata: {name: plain-decode, namespace: default}
spec: {deployment: plain, role: decode, replicas: 4}
status:
  replicas: 4
  readyReplicas: 4
  selector: pdserve.dev/deployment=plain,pdserve.dev/role=decode
  conditions:
  - {type: Active, status: 'True', reason: Scaling, message: it overrides spec.decode.replicas of plain,
    observedGeneration: 1, lastTransitionTime: '2026-12-01T00:05:00Z'}
