apiVersion: v2
name: sandmesh
description: Firecracker microVM sandboxes for AI agents' untrusted code
type: application
version: 0.9.0
appVersion: "0.9.0"
kubeVersion: ">=1.30.0-0"
