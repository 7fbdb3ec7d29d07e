{{/* A Grafana dashboard with the panels of files/panels.yaml, three in a row. */}}
{{- define "pdserve.dashboard" -}}
uid: pdserve
title: pdserve
schemaVersion: 39
refresh: 30s
time: {from: now-1h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: {uid: "${datasource}"}
      query: label_values(pdserve_deployment_info, namespace)
      refresh: 2
    - name: pd
      type: query
      datasource: {uid: "${datasource}"}
      query: label_values(pdserve_deployment_info{namespace="$namespace"}, pd)
      refresh: 2
panels:
  {{- $panels := .Files.Get "files/panels.yaml" | replace "{PD" `{namespace="$namespace",pd="$pd"` | replace "[R]" "[$__rate_interval]" }}
  {{- range $index, $panel := (fromYaml $panels).panels }}
  - id: {{ add1 $index }}
    type: timeseries
    title: {{ quote $panel.title }}
    datasource: {uid: "${datasource}"}
    gridPos: {"x": {{ mul 8 (mod $index 3) }}, "y": {{ mul 8 (div $index 3) }}, "w": 8, "h": 8}
    fieldConfig: {defaults: {unit: {{ $panel.unit }}, min: 0}}
    targets:
      {{- range $legend, $query := $panel.queries }}
      - {refId: {{ quote $legend }}, legendFormat: {{ quote $legend }}, expr: {{ toJson $query }}}
      {{- end }}
  {{- end }}
{{- end }}
