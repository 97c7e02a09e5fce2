{{- $role := list . "master" }}
{{- $name := printf "%s-master" (include "shardwell.name" .) }}
{{- $count := int .Values.master.replicas }}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace $name | dig "spec" "replicas" 0 | int }}
{{- /* A claim outlasts its pod, so it also shows masters that were scaled away or uninstalled without being removed. */}}
{{- $claim := printf "data-%s-%d" $name $count }}
{{- if or (gt $running $count) (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim) }}
{{- fail (printf "master.replicas is %d, but the cluster has more masters, and stopping them could cost its quorum. Set it as before, or first take %s-%d and the later ones out with `shardwell members remove`, scale the StatefulSet to %d and delete their volume claims" $count $name $count $count) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "shardwell.labels" $role | nindent 4 }}
spec:
  clusterIP: None
  # Masters must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {{- include "shardwell.labels" $role | nindent 4 }}
  ports:
    - {name: control, port: 50051}
    - {name: http, port: 9003}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "shardwell.labels" $role | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.master.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "shardwell.labels" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardwell.labels" $role | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9003"}
    spec:
      {{- include "shardwell.pod" $role | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "shardwell.labels" $role | nindent 20 }}
      containers:
        - ports:
            - {name: control, containerPort: 50051}
            - {name: http, containerPort: 9003}
          volumeMounts:
            - {name: data, mountPath: /var/lib/shardwell}
          resources: {{ toJson .Values.master.resources }}
          securityContext: {{- include "shardwell.rights" list | nindent 12 }}
          {{- include "shardwell.container" $role | nindent 10 }}
            - {name: SHARDWELL_LISTEN, value: "[::]:50051"}
            - {name: SHARDWELL_ADVERTISE, value: "$(POD_NAME).{{ include "shardwell.domain" . }}"}
            - {name: SHARDWELL_PEERS, value: "$(SHARDWELL_MASTERS)"}
            - {name: SHARDWELL_HTTP, value: "[::]:9003"}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.master.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote .Values.master.storage }}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "shardwell.labels" $role | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "shardwell.labels" $role | nindent 6 }}
