apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gateway
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: *labels
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: gateway
          image: sandmesh
          command: [sandmesh, serve, gateway]
          envFrom:
            - configMapRef: {name: settings}
          env:
            - {name: SANDMESH_LISTEN, value: "0.0.0.0:7070"}
            - {name: SANDMESH_DATA_LISTEN, value: "0.0.0.0:7071"}
            # The Ingress. Count any load balancer that also adds to X-Forwarded-For.
            - {name: SANDMESH_TRUSTED_PROXIES, value: "1"}
            # The audit spool ends with the pod, so a mutation waits for the database.
            - {name: SANDMESH_AUDIT_COMMIT_SECONDS, value: "1"}
          ports:
            - {name: management, containerPort: 7070}
            - {name: data, containerPort: 7071}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Serves on while the Ingress learns that it is going.
            preStop:
              sleep: {seconds: 8}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: home, mountPath: /var/lib/sandmesh}
            - {name: tls, mountPath: /etc/sandmesh/tls, readOnly: true}
      terminationGracePeriodSeconds: 35
      volumes:
        # Sockets, and at most 48 MiB of audit entries, which outlive a container that is killed.
        - name: home
          emptyDir: {sizeLimit: 64Mi}
        - name: tls
          secret: {secretName: gateway-tls, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
  annotations:
    traefik.ingress.kubernetes.io/service.serversscheme: h2c
spec:
  selector:
    app.kubernetes.io/name: gateway
  # gRPC needs HTTP/2 all the way.
  ports:
    - {name: management, port: 7070, targetPort: management, appProtocol: kubernetes.io/h2c}
    - {name: data, port: 7071, targetPort: data, appProtocol: kubernetes.io/h2c}
---
apiVersion: v1
kind: Service
metadata:
  name: previews
spec:
  selector:
    app.kubernetes.io/name: gateway
  # The data plane again, over HTTP/1.1, which WebSockets need.
  ports:
    - {name: data, port: 7071, targetPort: data, appProtocol: kubernetes.io/ws}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gateway}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: gateway
