{{- if not .Values.token.existingSecret }}
{{- $name := include "shardwell.secret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "shardwell.labels" (list . "token") | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
