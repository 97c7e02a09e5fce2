{{- $role := list . "node" }}
{{- $node := .Values.node }}
{{- /* `helm upgrade --reuse-values` leaves out the settings that an earlier chart lacked. */}}
{{- $rdma := $node.rdma | default dict }}
{{- $resources := deepCopy ($node.resources | default dict) }}
{{- with $rdma.resource }}{{ $resources = merge $resources (dict "limits" (dict . 1)) }}{{ end }}
{{- /* The directories that the node's user is given. */}}
{{- $owned := dict }}
{{- with $node.socketPath }}{{ $_ := set $owned "sockets" (dict "host" . "pod" "/run/shardwell") }}{{ end }}
{{- with $node.memoryPath }}{{ $_ := set $owned "memory" (dict "host" . "pod" "/memory") }}{{ end }}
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
      {{- with $owned }}
      # The kubelet makes a host's directory for root, whatever the pod's fsGroup.
      initContainers:
        - name: directories
          {{- include "shardwell.image" $ | nindent 10 }}
          command: [chown, "10051"{{ range . }}, {{ .pod }}{{ end }}]
          resources: {{ toJson $node.resources }}
          securityContext: {{- include "shardwell.rights" (list "CHOWN") | nindent 12 }}
          volumeMounts:
            {{- range $name, $path := . }}
            - {name: {{ $name }}, mountPath: {{ $path.pod }}}
            {{- end }}
      {{- end }}
      containers:
        - ports:
            - {name: data, containerPort: {{ $node.port }}}
            - {name: http, containerPort: {{ $node.httpPort }}}
          volumeMounts:
            {{- range $name, $path := $owned }}
            - {name: {{ $name }}, mountPath: {{ $path.pod }}}
            {{- end }}
            {{- if $node.diskPath }}
            - {name: disk, mountPath: /disk}
            {{- end }}
          resources: {{ toJson $resources }}
          {{- if or $rdma.resource $rdma.privileged }}
          # A pod cannot raise its memlock limit. So it starts as root, and becomes the usual user with only IPC_LOCK.
          command: [setpriv, --reuid=10051, --regid=10051, --keep-groups, --no-new-privs,
                    --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, shardwell]
          {{- end }}
          securityContext:
            {{- if $rdma.privileged }}
            {privileged: true, readOnlyRootFilesystem: true, runAsNonRoot: false, runAsUser: 0}
            {{- else }}
            {{- include "shardwell.rights" (empty $rdma.resource | ternary list (list "IPC_LOCK" "SETUID" "SETGID")) | nindent 12 }}
            {{- end }}
          {{- include "shardwell.container" $role | nindent 10 }}
            - {name: SHARDWELL_LISTEN, value: "[::]:{{ $node.port }}"}
            - {name: SHARDWELL_ADVERTISE, value: "$(POD_IP)"}
            - {name: SHARDWELL_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SHARDWELL_DOMAIN, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SHARDWELL_HTTP, value: "[::]:{{ $node.httpPort }}"}
            - {name: SHARDWELL_MEMORY, value: {{ quote $node.memory }}}
            - {name: SHARDWELL_ANY_USER, value: "true"}
            {{- if $node.memoryPath }}
            - {name: SHARDWELL_MEMORY_DIR, value: /memory}
            {{- end }}
            {{- if $node.diskPath }}
            - {name: SHARDWELL_DISK, value: /disk}
            {{- end }}
      volumes:
        {{- range $name, $path := $owned }}
        - {name: {{ $name }}, hostPath: {path: {{ quote $path.host }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- with $node.diskPath }}
        - {name: disk, hostPath: {path: {{ quote . }}, type: Directory}}
        {{- end }}
