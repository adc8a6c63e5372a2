apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: worker
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: worker
  template:
    metadata:
      labels: *labels
    spec:
      # The end of a pid namespace kills all in it, and the next worker finds VMs by their pids.
      hostPID: true
      # VMs' links end in the node's network namespace, which outlives the pod.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        - name: doctor
          image: sandmesh-node
          command: [sandmesh, doctor, --node]
          envFrom: &settings
            - configMapRef: {name: node-settings}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          # The worker's own, since those are what it checks.
          securityContext: &privileges
            # Kubernetes gives bidirectional mounts, /dev/kvm and the host's cgroup namespace only to
            # a privileged container. The worker also makes namespaces, jails and a loop device.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            # Disks, jails, records, the snapshot cache and the node's key.
            - &home {name: home, mountPath: /var/lib/sandmesh-node}
            # Each VM's network namespace is a mount here, which must reach the host to outlive the pod.
            - &run {name: run, mountPath: /run/sandmesh, mountPropagation: Bidirectional}
            # VMs get cgroups outside the pod's, since its end kills all below its own.
            - &cgroups {name: cgroups, mountPath: /sys/fs/cgroup}
      containers:
        - name: worker
          image: sandmesh-node
          command: [sandmesh, serve, worker]
          envFrom: *settings
          env:
            - name: HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - {name: SANDMESH_RPC_LISTEN, value: "$(HOST_IP):7072"}
            - {name: SANDMESH_METRICS_LISTEN, value: "$(HOST_IP):7073"}
            - {name: SANDMESH_CONTROLLER_ADDRESS, value: controller.sandmesh.svc}
            - {name: SANDMESH_TLS_FOLDER, value: /etc/sandmesh/tls}
            - name: SANDMESH_STORE_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: store, key: access-key}
            - name: SANDMESH_STORE_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: store, key: secret-key}
          ports:
            - {name: rpc, containerPort: 7072}
            - {name: metrics, containerPort: 7073}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # No memory limit: the page cache of the snapshots that it unpacks is charged to it.
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext: *privileges
          volumeMounts:
            - *home
            - *run
            - *cgroups
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/sandmesh/tls, readOnly: true}
      volumes:
        - name: home
          hostPath: {path: /var/lib/sandmesh-node, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/sandmesh, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: tmp
          emptyDir: {}
        # It can only enrol. The node then has a short-lived certificate for a key of its own.
        - name: tls
          secret: {secretName: node-tls, defaultMode: 0400}
