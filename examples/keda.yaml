# KEDA scales the decode pods of the PDDeployment `chat` in `default` by the sequences they hold.
# It needs KEDA, and a Prometheus that has the chart's PodMonitor.
apiVersion: pdserve.dev/v1alpha1
kind: PDScaler
metadata:
  name: chat-decode
spec:
  deployment: chat
  role: decode # no replicas, or each apply would undo KEDA's count; so it starts at 1
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat-decode
spec:
  scaleTargetRef:
    apiVersion: pdserve.dev/v1alpha1
    kind: PDScaler
    name: chat-decode
  minReplicaCount: 2 # never 0: with no pod, nothing would report demand
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: >-
          sum(vllm:num_requests_running{namespace="default",pd="chat",role="decode"})
          + sum(vllm:num_requests_waiting{namespace="default",pd="chat",role="decode"})
        ignoreNullValues: "false" # pods that are not scraped are an error, not idle
        threshold: "24" # for each pod: three quarters of maxSequences
