image:
  # Build it from deploy/Dockerfile, and push it where your cluster can pull it.
  repository: shardwell
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

token:
  # A Secret with the key `token`. Without one, the chart makes its own, and keeps it through upgrades.
  # Tools that only render the chart would make a new one each time, so with those, name one here.
  existingSecret: ""
tls: true
logFormat: json
clusterDomain: cluster.local

master:
  # 1, 3 or 5. An upgrade may raise it. It refuses to lower it until those masters have been removed, as
  # docs/deployment.md describes. Tools that only render the chart cannot check that.
  replicas: 3
  storage: 20Gi
  storageClassName: ""
  # Any flag of `shardwell master`, like {lease-ttl: 5s}.
  settings: {}
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []

node:
  # What each host lends. It counts against the pod's memory.
  memory: 8GiB
  # A directory on each host's tmpfs or hugetlbfs, in which that memory and its objects outlast the pod. It is given to
  # user 10051, and each release needs its own. See "Warm restarts" in docs/deployment.md for what it changes.
  memoryPath: ""
  # A directory on each host for the node's socket. Pods that mount it can map the node's memory. It is made if need
  # be, and given to user 10051. With "", only pods on the host's network can.
  socketPath: /run/shardwell
  # RoCE takes its addresses from the host's network.
  hostNetwork: true
  # Either gives the node RDMA devices, and the right to lock its memory.
  rdma:
    # A device plugin's resource, like rdma/rdma_shared_device_a. The node asks for one.
    resource: ""
    # Without a plugin, only a privileged container can open the devices.
    privileged: false
  port: 50060
  httpPort: 9004
  # A directory on each host for a disk tier. User 10051 must be able to write there.
  diskPath: ""
  # Any flag of `shardwell node`, like {disk-size: 1TiB}. A pod gets 35 s more than its `grace` to stop.
  settings: {}
  resources:
    requests: {cpu: "2", memory: 9Gi}
  nodeSelector: {}
  tolerations: []
