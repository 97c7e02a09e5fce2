{{- define "shardwell.name" -}}
{{- (contains "shardwell" .Release.Name | ternary .Release.Name (printf "%s-shardwell" .Release.Name)) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "shardwell.domain" -}}
{{ include "shardwell.name" . }}-master.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "shardwell.masters" -}}
{{- $count := int .Values.master.replicas -}}
{{- if not (has $count (list 1 3 5)) }}{{ fail "master.replicas is 1, 3 or 5" }}{{ end -}}
{{- range $number := until $count -}}
{{ if $number }},{{ end }}{{ include "shardwell.name" $ }}-master-{{ $number }}.{{ include "shardwell.domain" $ }}:50051
{{- end -}}
{{- end }}

{{- define "shardwell.secret" -}}
{{ .Values.token.existingSecret | default (include "shardwell.name" .) }}
{{- end }}

{{/* The rest take (list $ "master") or (list $ "node"). */}}
{{- define "shardwell.labels" -}}
app.kubernetes.io/name: shardwell
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "shardwell.pod" -}}
{{- $role := get (first .).Values (last .) -}}
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
nodeSelector: {{ toJson $role.nodeSelector }}
tolerations: {{ toJson $role.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10051
  fsGroup: 10051
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* It ends inside `env`, for the role's own variables to follow. */}}
{{- define "shardwell.container" -}}
{{- $top := first . -}}
{{- $role := get $top.Values (last .) -}}
name: {{ last . }}
image: "{{ $top.Values.image.repository }}:{{ $top.Values.image.tag | default $top.Chart.AppVersion }}"
imagePullPolicy: {{ $top.Values.image.pullPolicy }}
args:
  - {{ last . }}
  {{- range $flag, $value := $role.settings }}
  - {{ printf "--%s=%v" $flag (kindIs "float64" $value | ternary (toJson $value) $value) | quote }}
  {{- end }}
resources: {{ toJson $role.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# A master replays its log before it answers.
startupProbe:
  httpGet: {path: /livez, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 450
livenessProbe:
  httpGet: {path: /livez, port: http}
  timeoutSeconds: 5
  failureThreshold: 12
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
env:
  - name: SHARDWELL_TOKEN
    valueFrom: {secretKeyRef: {name: {{ include "shardwell.secret" $top | quote }}, key: token}}
  - {name: SHARDWELL_TLS, value: {{ $top.Values.tls | quote }}}
  - {name: SHARDWELL_LOG_FORMAT, value: {{ $top.Values.logFormat | quote }}}
  - {name: SHARDWELL_MASTERS, value: {{ include "shardwell.masters" $top | quote }}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- end }}
