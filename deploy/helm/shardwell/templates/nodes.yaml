{{- $role := list . "node" }}
{{- $node := .Values.node }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "shardwell.name" . }}-node
  labels: {{- include "shardwell.labels" $role | nindent 4 }}
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 1}}
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "shardwell.labels" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardwell.labels" $role | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: {{ quote $node.httpPort }}}
    spec:
      {{- include "shardwell.pod" $role | nindent 6 }}
      hostNetwork: {{ $node.hostNetwork }}
      dnsPolicy: ClusterFirstWithHostNet
      # Longer than --grace, for which a node moves its objects away.
      terminationGracePeriodSeconds: {{ add 35 (include "shardwell.seconds" (dig "grace" "25s" ($node.settings | default dict))) }}
      # `kubectl drain` leaves a DaemonSet's pods alone. This label takes the node off a host.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: shardwell/maintenance, operator: DoesNotExist}]
      containers:
        - ports:
            - {name: data, containerPort: {{ $node.port }}}
            - {name: http, containerPort: {{ $node.httpPort }}}
          {{- if $node.diskPath }}
          volumeMounts:
            - {name: disk, mountPath: /disk}
          {{- end }}
          {{- include "shardwell.container" $role | nindent 10 }}
            - {name: SHARDWELL_LISTEN, value: "[::]:{{ $node.port }}"}
            - {name: SHARDWELL_ADVERTISE, value: "$(POD_IP)"}
            - {name: SHARDWELL_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SHARDWELL_DOMAIN, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SHARDWELL_HTTP, value: "[::]:{{ $node.httpPort }}"}
            - {name: SHARDWELL_MEMORY, value: {{ quote $node.memory }}}
            - {name: SHARDWELL_ANY_USER, value: "true"}
      {{- with $node.diskPath }}
            - {name: SHARDWELL_DISK, value: /disk}
      volumes:
        - {name: disk, hostPath: {path: {{ quote . }}, type: Directory}}
      {{- end }}
