# The chart's values on the development cluster, whose pods can pull and download nothing.
image:
  registry: localhost/pdserve
  pullPolicy: Never
  operator: {tag: dev}
  runtime: {tag: dev}
  # The node has no GPU. With the CPU image, a pod that asks for one still starts and says so.
  runtimeGpu: {repository: runtime, tag: dev}
modelCache:
  volume:
    persistentVolumeClaim: {claimName: model-cache}
  offline: true
