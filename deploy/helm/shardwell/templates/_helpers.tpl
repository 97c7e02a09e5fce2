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

{{- define "shardwell.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A container's security context, from the list of its capabilities. Kubernetes gives those only to root. */}}
{{- define "shardwell.rights" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL], add: {{ toJson . }}}
{{- if . }}
runAsNonRoot: false
runAsUser: 0
{{- end }}
{{- end }}

{{/* A time as the program takes it, like "1m 30s", in seconds and rounded up. */}}
{{- define "shardwell.seconds" -}}
{{- $text := toString . | lower | nospace -}}
{{- $units := dict "ns|nsecs?|nanos" 1e-9 "us|µs|usecs?" 1e-6 "ms|msecs?|millis" 1e-3 "s|secs?|seconds?" 1 "m|mins?|minutes?" 60 "h|hrs?|hours?" 3600 "d|days?" 86400 "w|wks?|weeks?" 604800 -}}
{{- if not (regexMatch (printf `^(0|([0-9]+(\.[0-9]+)?(%s))+)$` (keys $units | join "|")) $text) -}}
{{- fail (printf "node.settings.grace is %v; write it with a unit, like 90s or 5m" .) -}}
{{- end -}}
{{- $seconds := 0.0 -}}
{{- range $part := regexFindAll `[0-9.]+[^0-9.]+` $text -1 -}}
{{- range $names, $factor := $units -}}
{{- if regexMatch (printf `^[0-9.]+(%s)$` $names) $part -}}
{{- $seconds = addf $seconds (mulf (regexFind `[0-9.]+` $part) $factor) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- ceil $seconds | int -}}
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
{{ include "shardwell.image" $top }}
args:
  - {{ last . }}
  {{- range $flag, $value := $role.settings }}
  - {{ printf "--%s=%v" $flag (kindIs "float64" $value | ternary (toJson $value) $value) | quote }}
  {{- end }}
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
