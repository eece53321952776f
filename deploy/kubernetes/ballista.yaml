# Exactly one: two schedulers do not share their executors.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dovetail-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: dovetail, role: scheduler}
  template:
    metadata:
      labels: {app: dovetail, role: scheduler}
    spec:
      # Their variables would begin with Dovetail's own prefix.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: dovetail
          image: dovetail
          args: [cluster, scheduler, --listen, "0.0.0.0:50050", --allow-unauthenticated]
          ports:
            - containerPort: 50050
          readinessProbe:
            httpGet: {path: /healthz, port: 50050}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
---
apiVersion: v1
kind: Service
metadata:
  name: dovetail-scheduler
spec:
  selector: {app: dovetail, role: scheduler}
  ports:
    - port: 50050
---
# Executors keep nothing, so they may be added, removed or preempted during a run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dovetail-executor
spec:
  replicas: 2
  selector:
    matchLabels: {app: dovetail, role: executor}
  template:
    metadata:
      labels: {app: dovetail, role: executor}
    spec:
      # Their variables would begin with Dovetail's own prefix.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: dovetail
          image: dovetail
          args: [cluster, executor, --listen, "0.0.0.0:50051", --allow-unauthenticated, --slots, "4", --memory-limit, 8GiB]
          envFrom:
            - configMapRef: {name: dovetail}
            - secretRef: {name: dovetail-store}
          ports:
            - containerPort: 50051
          resources:
            requests: {cpu: 4, memory: 12Gi}
            limits: {memory: 12Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/dovetail, subPath: data}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
# Ballista has no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dovetail-ballista
spec:
  podSelector:
    matchLabels: {app: dovetail}
    matchExpressions:
      - {key: role, operator: In, values: [scheduler, executor]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: dovetail}
