apiVersion: v2
name: shardwell
description: A distributed store for tensors, with replicated masters and a node on every host
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
