apiVersion: v2
name: gpuyard
description: Shares, places and rebalances GPUs
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
