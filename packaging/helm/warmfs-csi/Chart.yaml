apiVersion: v2
name: warmfs-csi
description: Object storage as volumes for ML training, served by warmfs
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
