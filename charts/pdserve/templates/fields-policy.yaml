{{- /*
CEL for the fields of an object that its schema lacks, as text, from (list PATH NEW OLD SCHEMA DEPTH).
CEL has no recursion, so this template unrolls it.
*/}}
{{- define "pdserve.unknownFields" -}}
{{- $path := index . 0 }}{{ $new := index . 1 }}{{ $old := index . 2 }}{{ $schema := index . 3 }}
{{- $depth := index . 4 }}
{{- $key := printf "k%d" $depth }}
{{- $innerPath := printf "%s + '.' + %s" $path $key }}
{{- $innerSchema := printf "%s.properties[%s]" $schema $key -}}
{{ $new }}.map({{ $key }}, !({{ $key }} in {{ $schema }}.properties)
? ({{ $key }} in {{ $old }} ? '' : ', unknown field "' + {{ $innerPath }} + '"')
: {{ if eq $depth 1 }}''{{ else }}!has({{ $innerSchema }}.properties) ? '' :
{{ include "pdserve.unknownFields" (list $innerPath (printf "%s[%s]" $new $key) (printf "%s[?%s].orValue(dyn({}))" $old $key) $innerSchema (sub $depth 1)) }}
{{- end }}).join('')
{{- end }}

{{- if .Values.admissionPolicy.enabled }}
{{- range $plural := list "pddeployments" "pdscalers" }}
{{- $name := printf "%s-%s-%s-fields" $.Release.Namespace $.Release.Name $plural }}
---
# The CRDs keep unknown fields, so that a rollback loses none. This policy refuses a new one, which
# is a typo. It lets a stored one stay, and reads the known ones from the installed CRD.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "pdserve.labels" $ | nindent 4 }}
spec:
  # The policy fails until the API server has read its parameter. A typo that gets in meanwhile
  # changes nothing, since the operator reports it as InvalidSpec.
  failurePolicy: Ignore
  paramKind: {apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition}
  matchConstraints:
    resourceRules:
      - apiGroups: [pdserve.dev]
        apiVersions: ["*"]
        resources: [{{ $plural }}]
        operations: [CREATE, UPDATE]
  variables:
    - name: schema
      expression: >-
        dyn(params).spec.versions.filter(v, v.name == request.kind.version)[0]
        .schema.openAPIV3Schema.properties.spec
    - name: stored
      expression: "oldObject == null ? dyn({}) : dyn(oldObject).spec"
    - name: unknown
      expression: >-
        {{- include "pdserve.unknownFields" (list "'spec'" "dyn(object).spec" "variables.stored" "variables.schema" 5) | nindent 8 }}
  validations:
    - expression: variables.unknown == ''
      messageExpression: variables.unknown.substring(2)
      message: the spec has an unknown field; `pdserve render FILE` names it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "pdserve.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  paramRef: {name: {{ $plural }}.pdserve.dev, parameterNotFoundAction: Allow}
  validationActions: [Deny]
  {{- with $.Values.watchNamespace }}
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
  {{- end }}
{{- end }}
{{- end }}
