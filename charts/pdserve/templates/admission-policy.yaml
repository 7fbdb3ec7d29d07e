{{- if .Values.admissionPolicy.enabled }}
{{- $name := printf "%s-%s-services" .Release.Namespace .Release.Name }}
# Without this policy, the operator would open a node port or order a load balancer
# for a user who has no right to create Services.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "pdserve.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [pdserve.dev]
        apiVersions: ["*"]
        resources: [pddeployments]
        operations: [CREATE, UPDATE]
  variables:
    - name: service
      expression: object.spec.router.service
  validations:
    - expression: >-
        (variables.service.type == 'ClusterIP' && size(variables.service.annotations) == 0)
        || (oldObject != null && oldObject.spec.router.service == variables.service)
        || authorizer.group('').resource('services').namespace(request.namespace)
        .check('create').allowed()
      reason: Forbidden
      message: >-
        spec.router.service: a type other than ClusterIP, or annotations, need the right to create
        Services in this namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "pdserve.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- with .Values.watchNamespace }}
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
  {{- end }}
{{- end }}
