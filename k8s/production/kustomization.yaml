# Copy this folder, and give your own images, hosts and bucket. See docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: sandmesh, newName: sandmesh, newTag: 0.7.0}
  - {name: sandmesh-node, newName: sandmesh-node, newTag: 0.7.0}
configMapGenerator:
  - name: settings
    namespace: sandmesh
    behavior: merge
    literals:
      - SANDMESH_PUBLIC_DATA_URL=https://data.example.com
      # Guests write these pages, so keep them off the domain that has your cookies.
      - SANDMESH_PREVIEW_DOMAIN=preview.example.net
  - name: node-settings
    namespace: sandmesh-nodes
    behavior: merge
    literals:
      # Never emulation: on a node without KVM, the doctor fails and no worker starts.
      - SANDMESH_DRIVER=firecracker
      - SANDMESH_STORE_URL=s3://sandmesh/production
      - SANDMESH_STORE_ENDPOINT=https://s3.example.com
patches:
  - target: {kind: Ingress, name: planes}
    patch: |
      - {op: replace, path: /spec/tls/0/hosts, value: [api.example.com, data.example.com]}
      - {op: replace, path: /spec/rules/0/host, value: api.example.com}
      - {op: replace, path: /spec/rules/1/host, value: data.example.com}
  - target: {kind: Ingress, name: previews}
    patch: |
      - {op: replace, path: /spec/tls/0/hosts, value: ["*.preview.example.net"]}
      - {op: replace, path: /spec/rules/0/host, value: "*.preview.example.net"}
