# The model pods' sets that release 0.1.0 rendered for resources.yaml. Never edit this file.
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: plain-prefill-abb8310a57
  namespace: default
  labels: {pdserve.dev/deployment: plain, pdserve.dev/role: prefill, pdserve.dev/template: abb8310a57,
    pdserve.dev/revision: fec0605370, app.kubernetes.io/managed-by: pdserve}
  annotations: {pdserve.dev/defaults: '{"routerImage":"localhost/pdserve/operator:0.1.0","runtimeImage":"localhost/pdserve/runtime:0.1.0","runtimeGpuImage":"localhost/pdserve/runtime-gpu:0.1.0","imagePullPolicy":"IfNotPresent","imagePullSecrets":[],"modelCacheVolume":{},"modelCacheOffline":false,"tolerations":[],"nodeSelector":{},"priorityClassName":"","runtimeClassName":"","networkPolicy":{"enabled":true,"operator":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"pdserve-system"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"pdserve","app.kubernetes.io/instance":"pdserve"}}}],"scrapers":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"extraClients":[]}}'}
spec:
  replicas: 1
  selector:
    matchLabels: {pdserve.dev/deployment: plain, pdserve.dev/role: prefill, pdserve.dev/template: abb8310a57}
  template:
    metadata:
      labels: {pdserve.dev/deployment: plain, pdserve.dev/role: prefill, pdserve.dev/template: abb8310a57,
        pdserve.dev/revision: fec0605370}
    spec:
      containers:
      - name: runtime
        image: localhost/pdserve/runtime-gpu:0.1.0
        imagePullPolicy: IfNotPresent
        command: [python, -m, pdserve_runtime.supervisor]
        env:
        - {name: PDSERVE_CONFIG, value: '{"host":"","port":8000,"adminPort":8002,"drainTimeoutSeconds":300.0,"clientTimeoutSeconds":120.0,"deployment":"default/plain","role":"prefill","revision":"fec0605370","model":{"name":"org/model","revision":null,"servedName":"org/model","maxLength":null},"device":"gpu","maxSequences":32,"cache":{"dtype":"auto","blockSize":16,"sizeBytes":null},"speculative":null,"transferBackend":"zmq","startupTimeoutSeconds":1800.0,"memoryLimit":"container","transferPort":8001,"fastdeploy":null}'}
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - name: PDSERVE_CPU_REQUEST
          valueFrom:
            resourceFieldRef: {resource: requests.cpu}
        - {name: HF_HOME, value: /tmp/huggingface}
        ports:
        - {name: http, containerPort: 8000}
        - {name: admin, containerPort: 8002}
        - {name: transfer, containerPort: 8001}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        readinessProbe:
          httpGet: {path: /readyz, port: 8000}
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet: {path: /livez, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        lifecycle:
          preStop:
            exec:
              command: [python, -m, pdserve_runtime.pid_one]
        resources:
          requests: {nvidia.com/gpu: '1'}
          limits: {nvidia.com/gpu: '1'}
      volumes:
      - name: scratch
        emptyDir: {}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 320
      enableServiceLinks: false
      automountServiceAccountToken: false
      readinessGates:
      - {conditionType: pdserve.dev/cache-ready}
      - {conditionType: pdserve.dev/transfer-verified}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: plain-decode-f36e9bdf41
  namespace: default
  labels: {pdserve.dev/deployment: plain, pdserve.dev/role: decode, pdserve.dev/template: f36e9bdf41,
    pdserve.dev/revision: fec0605370, app.kubernetes.io/managed-by: pdserve}
  annotations: {pdserve.dev/defaults: '{"routerImage":"localhost/pdserve/operator:0.1.0","runtimeImage":"localhost/pdserve/runtime:0.1.0","runtimeGpuImage":"localhost/pdserve/runtime-gpu:0.1.0","imagePullPolicy":"IfNotPresent","imagePullSecrets":[],"modelCacheVolume":{},"modelCacheOffline":false,"tolerations":[],"nodeSelector":{},"priorityClassName":"","runtimeClassName":"","networkPolicy":{"enabled":true,"operator":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"pdserve-system"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"pdserve","app.kubernetes.io/instance":"pdserve"}}}],"scrapers":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"extraClients":[]}}'}
spec:
  replicas: 1
  selector:
    matchLabels: {pdserve.dev/deployment: plain, pdserve.dev/role: decode, pdserve.dev/template: f36e9bdf41}
  template:
    metadata:
      labels: {pdserve.dev/deployment: plain, pdserve.dev/role: decode, pdserve.dev/template: f36e9bdf41,
        pdserve.dev/revision: fec0605370}
    spec:
      containers:
      - name: runtime
        image: localhost/pdserve/runtime-gpu:0.1.0
        imagePullPolicy: IfNotPresent
        command: [python, -m, pdserve_runtime.supervisor]
        env:
        - {name: PDSERVE_CONFIG, value: '{"host":"","port":8000,"adminPort":8002,"drainTimeoutSeconds":300.0,"clientTimeoutSeconds":120.0,"deployment":"default/plain","role":"decode","revision":"fec0605370","model":{"name":"org/model","revision":null,"servedName":"org/model","maxLength":null},"device":"gpu","maxSequences":32,"cache":{"dtype":"auto","blockSize":16,"sizeBytes":null},"speculative":null,"transferBackend":"zmq","startupTimeoutSeconds":1800.0,"memoryLimit":"container","transferPort":8001,"fastdeploy":null}'}
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - name: PDSERVE_CPU_REQUEST
          valueFrom:
            resourceFieldRef: {resource: requests.cpu}
        - {name: HF_HOME, value: /tmp/huggingface}
        ports:
        - {name: http, containerPort: 8000}
        - {name: admin, containerPort: 8002}
        - {name: transfer, containerPort: 8001}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        readinessProbe:
          httpGet: {path: /readyz, port: 8000}
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet: {path: /livez, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        lifecycle:
          preStop:
            exec:
              command: [python, -m, pdserve_runtime.pid_one]
        resources:
          requests: {nvidia.com/gpu: '1'}
          limits: {nvidia.com/gpu: '1'}
      volumes:
      - name: scratch
        emptyDir: {}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 320
      enableServiceLinks: false
      automountServiceAccountToken: false
      readinessGates:
      - {conditionType: pdserve.dev/cache-ready}
      - {conditionType: pdserve.dev/transfer-verified}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: every-field-prefill-8ab6a2ad34
  namespace: default
  labels: {pdserve.dev/deployment: every-field, pdserve.dev/role: prefill, pdserve.dev/template: 8ab6a2ad34,
    pdserve.dev/revision: 9ce05124c3, app.kubernetes.io/managed-by: pdserve}
  annotations: {pdserve.dev/defaults: '{"routerImage":"localhost/pdserve/operator:0.1.0","runtimeImage":"localhost/pdserve/runtime:0.1.0","runtimeGpuImage":"localhost/pdserve/runtime-gpu:0.1.0","imagePullPolicy":"IfNotPresent","imagePullSecrets":[],"modelCacheVolume":{},"modelCacheOffline":false,"tolerations":[],"nodeSelector":{},"priorityClassName":"","runtimeClassName":"","networkPolicy":{"enabled":true,"operator":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"pdserve-system"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"pdserve","app.kubernetes.io/instance":"pdserve"}}}],"scrapers":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"extraClients":[]}}'}
spec:
  replicas: 2
  selector:
    matchLabels: {pdserve.dev/deployment: every-field, pdserve.dev/role: prefill, pdserve.dev/template: 8ab6a2ad34}
  template:
    metadata:
      labels: {team: a, pdserve.dev/deployment: every-field, pdserve.dev/role: prefill, pdserve.dev/template: 8ab6a2ad34,
        pdserve.dev/revision: 9ce05124c3}
      annotations: {example.com/owner: search}
    spec:
      containers:
      - name: runtime
        image: registry.example.com/runtime:0.1.0
        imagePullPolicy: IfNotPresent
        command: [python, -m, pdserve_runtime.supervisor]
        env:
        - {name: PDSERVE_CONFIG, value: '{"host":"","port":8000,"adminPort":8002,"drainTimeoutSeconds":60.0,"clientTimeoutSeconds":120.0,"deployment":"default/every-field","role":"prefill","revision":"9ce05124c3","model":{"name":"org/model","revision":"v2","servedName":"chat","maxLength":4096},"device":"cpu","maxSequences":8,"cache":{"dtype":"block_wise_fp8","blockSize":32,"sizeBytes":2147483648},"speculative":{"method":"mtp","tokens":2,"model":"/models/head"},"transferBackend":"nixl","startupTimeoutSeconds":600.0,"memoryLimit":"container","transferPort":8001,"fastdeploy":null}'}
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - name: PDSERVE_CPU_REQUEST
          valueFrom:
            resourceFieldRef: {resource: requests.cpu}
        - {name: HF_HOME, value: /tmp/huggingface}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: hub, key: read}
        ports:
        - {name: http, containerPort: 8000}
        - {name: admin, containerPort: 8002}
        - {name: transfer, containerPort: 8001}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: model, mountPath: /models, readOnly: true}
        readinessProbe:
          httpGet: {path: /readyz, port: 8000}
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet: {path: /livez, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        lifecycle:
          preStop:
            exec:
              command: [python, -m, pdserve_runtime.pid_one]
        args: [--threads, '2']
        resources:
          requests: {cpu: '2', memory: 8Gi}
          limits: {memory: 16Gi}
      volumes:
      - name: scratch
        emptyDir: {}
      - persistentVolumeClaim: {claimName: heads}
        name: model
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 80
      enableServiceLinks: false
      automountServiceAccountToken: false
      readinessGates:
      - {conditionType: pdserve.dev/cache-ready}
      - {conditionType: pdserve.dev/transfer-verified}
      priorityClassName: high
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: every-field-decode-b73e924942
  namespace: default
  labels: {pdserve.dev/deployment: every-field, pdserve.dev/role: decode, pdserve.dev/template: b73e924942,
    pdserve.dev/revision: 9ce05124c3, app.kubernetes.io/managed-by: pdserve}
  annotations: {pdserve.dev/defaults: '{"routerImage":"localhost/pdserve/operator:0.1.0","runtimeImage":"localhost/pdserve/runtime:0.1.0","runtimeGpuImage":"localhost/pdserve/runtime-gpu:0.1.0","imagePullPolicy":"IfNotPresent","imagePullSecrets":[],"modelCacheVolume":{},"modelCacheOffline":false,"tolerations":[],"nodeSelector":{},"priorityClassName":"","runtimeClassName":"","networkPolicy":{"enabled":true,"operator":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"pdserve-system"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"pdserve","app.kubernetes.io/instance":"pdserve"}}}],"scrapers":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"extraClients":[]}}'}
spec:
  replicas: 3
  selector:
    matchLabels: {pdserve.dev/deployment: every-field, pdserve.dev/role: decode, pdserve.dev/template: b73e924942}
  template:
    metadata:
      labels: {team: a, pdserve.dev/deployment: every-field, pdserve.dev/role: decode, pdserve.dev/template: b73e924942,
        pdserve.dev/revision: 9ce05124c3}
      annotations: {example.com/owner: search}
    spec:
      containers:
      - name: runtime
        image: registry.example.com/runtime:0.1.0
        imagePullPolicy: IfNotPresent
        command: [python, -m, pdserve_runtime.supervisor]
        env:
        - {name: PDSERVE_CONFIG, value: '{"host":"","port":8000,"adminPort":8002,"drainTimeoutSeconds":60.0,"clientTimeoutSeconds":120.0,"deployment":"default/every-field","role":"decode","revision":"9ce05124c3","model":{"name":"org/model","revision":"v2","servedName":"chat","maxLength":4096},"device":"cpu","maxSequences":64,"cache":{"dtype":"block_wise_fp8","blockSize":32,"sizeBytes":2147483648},"speculative":{"method":"mtp","tokens":2,"model":"/models/head"},"transferBackend":"nixl","startupTimeoutSeconds":600.0,"memoryLimit":"container","transferPort":8001,"fastdeploy":null}'}
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - name: PDSERVE_CPU_REQUEST
          valueFrom:
            resourceFieldRef: {resource: requests.cpu}
        - {name: HF_HOME, value: /tmp/huggingface}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: hub, key: read}
        ports:
        - {name: http, containerPort: 8000}
        - {name: admin, containerPort: 8002}
        - {name: transfer, containerPort: 8001}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: model, mountPath: /models, readOnly: true}
        readinessProbe:
          httpGet: {path: /readyz, port: 8000}
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet: {path: /livez, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        lifecycle:
          preStop:
            exec:
              command: [python, -m, pdserve_runtime.pid_one]
        args: [--prefix-cache=false]
        resources:
          requests: {cpu: '2', memory: 8Gi}
          limits: {memory: 16Gi}
      volumes:
      - name: scratch
        emptyDir: {}
      - persistentVolumeClaim: {claimName: heads}
        name: model
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 80
      enableServiceLinks: false
      automountServiceAccountToken: false
      readinessGates:
      - {conditionType: pdserve.dev/cache-ready}
      - {conditionType: pdserve.dev/transfer-verified}
      priorityClassName: high
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: stock-prefill-f56eae0e90
  namespace: default
  labels: {pdserve.dev/deployment: stock, pdserve.dev/role: prefill, pdserve.dev/template: f56eae0e90,
    pdserve.dev/revision: 85cfc06dd5, app.kubernetes.io/managed-by: pdserve}
  annotations: {pdserve.dev/defaults: '{"routerImage":"localhost/pdserve/operator:0.1.0","runtimeImage":"localhost/pdserve/runtime:0.1.0","runtimeGpuImage":"localhost/pdserve/runtime-gpu:0.1.0","imagePullPolicy":"IfNotPresent","imagePullSecrets":[],"modelCacheVolume":{},"modelCacheOffline":false,"tolerations":[],"nodeSelector":{},"priorityClassName":"","runtimeClassName":"","networkPolicy":{"enabled":true,"operator":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"pdserve-system"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"pdserve","app.kubernetes.io/instance":"pdserve"}}}],"scrapers":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"extraClients":[]}}'}
spec:
  replicas: 1
  selector:
    matchLabels: {pdserve.dev/deployment: stock, pdserve.dev/role: prefill, pdserve.dev/template: f56eae0e90}
  template:
    metadata:
      labels: {pdserve.dev/deployment: stock, pdserve.dev/role: prefill, pdserve.dev/template: f56eae0e90,
        pdserve.dev/revision: 85cfc06dd5}
    spec:
      containers:
      - name: runtime
        image: registry.example.com/fastdeploy:2.5
        imagePullPolicy: IfNotPresent
        command: [python, -m, fastdeploy.entrypoints.openai.api_server, --model=/models/ernie, --served-model-name=/models/ernie,
          --splitwise-role=prefill, '--router=127.0.0.1:8000', --port=8180, --metrics-port=8181, --engine-worker-queue-port=8182,
          --cache-queue-port=8183, --pd-comm-port=8184, '--rdma-comm-ports=8190,8191,8192,8193', --cache-transfer-protocol=rdma,
          --tensor-parallel-size=4, --block-size=64, --max-num-seqs=32, --timeout-graceful-shutdown=5,
          '--quantization={"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type":
            "wint4"}']
        env:
        - {name: HOME, value: /tmp}
        - {name: USER, value: pdserve}
        - {name: FD_LOG_DIR, value: /tmp/log}
        ports:
        - {name: metrics, containerPort: 8181}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: model, mountPath: /models, readOnly: true}
        readinessProbe:
          httpGet: {path: /readyz, port: 8000}
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet: {path: /livez, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: false
          capabilities:
            drop: [ALL]
        workingDir: /tmp
        lifecycle:
          preStop:
            exec:
              command: [python, -I, -S, -c, 'import http.client as h; c = h.HTTPConnection(''127.0.0.1'',
                  8000); c.request(''POST'', ''/drain''); c.getresponse()']
        resources:
          requests: {nvidia.com/gpu: '4'}
          limits: {nvidia.com/gpu: '4'}
      volumes:
      - name: scratch
        emptyDir: {}
      - name: shm
        emptyDir: {medium: Memory}
      - persistentVolumeClaim: {claimName: weights}
        name: model
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        runAsUser: 65532
        runAsGroup: 65532
      terminationGracePeriodSeconds: 320
      enableServiceLinks: false
      initContainers:
      - name: supervisor
        image: localhost/pdserve/operator:0.1.0
        imagePullPolicy: IfNotPresent
        command: [python, -m, pdserve_runtime.supervisor]
        env:
        - {name: PDSERVE_CONFIG, value: '{"host":"","port":8000,"adminPort":8002,"drainTimeoutSeconds":300.0,"clientTimeoutSeconds":120.0,"deployment":"default/stock","role":"prefill","revision":"85cfc06dd5","model":{"name":"/models/ernie","revision":null,"servedName":"/models/ernie","maxLength":null},"device":"gpu","maxSequences":32,"cache":{"dtype":"auto","blockSize":64,"sizeBytes":null},"speculative":null,"transferBackend":"zmq","startupTimeoutSeconds":1800.0,"memoryLimit":"container","transferPort":8001,"fastdeploy":{"ranks":4,"modelFolder":"/models/ernie","mtpFolder":null,"quantization":{"quantization":"mix_quant","dense_quant_type":"wint8","moe_quant_type":"wint4"},"logFolder":"/tmp/log","ports":{"api":8180,"metrics":8181,"engineQueue":8182,"cacheQueue":8183,"connector":8184,"firstRdma":8190}}}'}
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: model, mountPath: /models, readOnly: true}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        resources:
          requests: {cpu: 50m, memory: 128Mi}
        restartPolicy: Always
        ports:
        - {name: http, containerPort: 8000}
        - {name: admin, containerPort: 8002}
        livenessProbe:
          httpGet: {path: /status, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
      shareProcessNamespace: true
      automountServiceAccountToken: false
      readinessGates:
      - {conditionType: pdserve.dev/cache-ready}
      - {conditionType: pdserve.dev/transfer-verified}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata:
  name: stock-decode-cc1c53ff90
  namespace: default
  labels: {pdserve.dev/deployment: stock, pdserve.dev/role: decode, pdserve.dev/template: cc1c53ff90,
    pdserve.dev/revision: 85cfc06dd5, app.kubernetes.io/managed-by: pdserve}
  annotations: {pdserve.dev/defaults: '{"routerImage":"localhost/pdserve/operator:0.1.0","runtimeImage":"localhost/pdserve/runtime:0.1.0","runtimeGpuImage":"localhost/pdserve/runtime-gpu:0.1.0","imagePullPolicy":"IfNotPresent","imagePullSecrets":[],"modelCacheVolume":{},"modelCacheOffline":false,"tolerations":[],"nodeSelector":{},"priorityClassName":"","runtimeClassName":"","networkPolicy":{"enabled":true,"operator":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"pdserve-system"}},"podSelector":{"matchLabels":{"app.kubernetes.io/name":"pdserve","app.kubernetes.io/instance":"pdserve"}}}],"scrapers":[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}],"extraClients":[]}}'}
spec:
  replicas: 1
  selector:
    matchLabels: {pdserve.dev/deployment: stock, pdserve.dev/role: decode, pdserve.dev/template: cc1c53ff90}
  template:
    metadata:
      labels: {pdserve.dev/deployment: stock, pdserve.dev/role: decode, pdserve.dev/template: cc1c53ff90,
        pdserve.dev/revision: 85cfc06dd5}
    spec:
      containers:
      - name: runtime
        image: registry.example.com/fastdeploy:2.5
        imagePullPolicy: IfNotPresent
        command: [python, -m, fastdeploy.entrypoints.openai.api_server, --model=/models/ernie, --served-model-name=/models/ernie,
          --splitwise-role=decode, '--router=127.0.0.1:8000', --port=8180, --metrics-port=8181, --engine-worker-queue-port=8182,
          --cache-queue-port=8183, --pd-comm-port=8184, '--rdma-comm-ports=8190,8191,8192,8193', --cache-transfer-protocol=rdma,
          --tensor-parallel-size=4, --block-size=64, --max-num-seqs=32, --timeout-graceful-shutdown=5,
          '--quantization={"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type":
            "wint4"}']
        env:
        - {name: HOME, value: /tmp}
        - {name: USER, value: pdserve}
        - {name: FD_LOG_DIR, value: /tmp/log}
        ports:
        - {name: metrics, containerPort: 8181}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: model, mountPath: /models, readOnly: true}
        readinessProbe:
          httpGet: {path: /readyz, port: 8000}
          periodSeconds: 1
          timeoutSeconds: 3
          failureThreshold: 1
        livenessProbe:
          httpGet: {path: /livez, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: false
          capabilities:
            drop: [ALL]
        workingDir: /tmp
        lifecycle:
          preStop:
            exec:
              command: [python, -I, -S, -c, 'import http.client as h; c = h.HTTPConnection(''127.0.0.1'',
                  8000); c.request(''POST'', ''/drain''); c.getresponse()']
        resources:
          requests: {nvidia.com/gpu: '4'}
          limits: {nvidia.com/gpu: '4'}
      volumes:
      - name: scratch
        emptyDir: {}
      - name: shm
        emptyDir: {medium: Memory}
      - persistentVolumeClaim: {claimName: weights}
        name: model
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        runAsUser: 65532
        runAsGroup: 65532
      terminationGracePeriodSeconds: 320
      enableServiceLinks: false
      initContainers:
      - name: supervisor
        image: localhost/pdserve/operator:0.1.0
        imagePullPolicy: IfNotPresent
        command: [python, -m, pdserve_runtime.supervisor]
        env:
        - {name: PDSERVE_CONFIG, value: '{"host":"","port":8000,"adminPort":8002,"drainTimeoutSeconds":300.0,"clientTimeoutSeconds":120.0,"deployment":"default/stock","role":"decode","revision":"85cfc06dd5","model":{"name":"/models/ernie","revision":null,"servedName":"/models/ernie","maxLength":null},"device":"gpu","maxSequences":32,"cache":{"dtype":"auto","blockSize":64,"sizeBytes":null},"speculative":null,"transferBackend":"zmq","startupTimeoutSeconds":1800.0,"memoryLimit":"container","transferPort":8001,"fastdeploy":{"ranks":4,"modelFolder":"/models/ernie","mtpFolder":null,"quantization":{"quantization":"mix_quant","dense_quant_type":"wint8","moe_quant_type":"wint4"},"logFolder":"/tmp/log","ports":{"api":8180,"metrics":8181,"engineQueue":8182,"cacheQueue":8183,"connector":8184,"firstRdma":8190}}}'}
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        volumeMounts:
        - {name: scratch, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: model, mountPath: /models, readOnly: true}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        resources:
          requests: {cpu: 50m, memory: 128Mi}
        restartPolicy: Always
        ports:
        - {name: http, containerPort: 8000}
        - {name: admin, containerPort: 8002}
        livenessProbe:
          httpGet: {path: /status, port: 8000}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 2
      shareProcessNamespace: true
      automountServiceAccountToken: false
      readinessGates:
      - {conditionType: pdserve.dev/cache-ready}
      - {conditionType: pdserve.dev/transfer-verified}
