# The chart's values on the development cluster, whose pods have no outside network.
image:
  registry: localhost/pdserve
  pullPolicy: Never
  operator: {tag: dev}
  runtime: {tag: dev}
  # The node has no GPU. With the CPU image, a pod that asks for one starts and reports NoCudaDevice.
  runtimeGpu: {repository: runtime, tag: dev}
modelCache:
  volume:
    persistentVolumeClaim: {claimName: model-cache}
  offline: true
