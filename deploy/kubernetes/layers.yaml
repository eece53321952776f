# Any number of replicas, each with the deltas of all workers.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dovetail-serving
spec:
  replicas: 2
  selector:
    matchLabels: {app: dovetail, role: serving}
  template:
    metadata:
      labels: {app: dovetail, role: serving}
    spec:
      # Their variables would begin with Dovetail's own prefix.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: dovetail
          image: dovetail
          args: [serve, --roles, serving, --memory-limit, 4GiB]
          envFrom:
            - configMapRef: {name: dovetail}
            - secretRef: {name: dovetail-store}
            - secretRef: {name: dovetail-tokens}
          ports:
            - containerPort: 7878
          readinessProbe:
            httpGet: {path: /readyz, port: 7878}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 2, memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/dovetail, subPath: data}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: dovetail
spec:
  selector: {app: dovetail, role: serving}
  ports:
    - port: 7878
---
# Up to 48 workers, which share the partitions and the lanes. Each that comes or goes has all rebuild their deltas, so
# scale by hand, and replace them together.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dovetail-speed
spec:
  replicas: 4
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {app: dovetail, role: speed}
  template:
    metadata:
      labels: {app: dovetail, role: speed}
    spec:
      # Their variables would begin with Dovetail's own prefix.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: dovetail
          image: dovetail
          args: [serve, --roles, speed, --memory-limit, 4GiB]
          envFrom:
            - configMapRef: {name: dovetail}
            - secretRef: {name: dovetail-store}
            - secretRef: {name: dovetail-tokens}
          ports:
            - containerPort: 7878
          readinessProbe:
            httpGet: {path: /healthz, port: 7878}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 2, memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/dovetail, subPath: data}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
# Archives the log, and hands computations to the executors.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dovetail-batch
spec:
  replicas: 1
  selector:
    matchLabels: {app: dovetail, role: batch}
  template:
    metadata:
      labels: {app: dovetail, role: batch}
    spec:
      # Their variables would begin with Dovetail's own prefix.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: dovetail
          image: dovetail
          args: [serve, --roles, batch, --memory-limit, 2GiB]
          envFrom:
            - configMapRef: {name: dovetail}
            - secretRef: {name: dovetail-store}
            - secretRef: {name: dovetail-tokens}
          ports:
            - containerPort: 7878
          readinessProbe:
            httpGet: {path: /healthz, port: 7878}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 2, memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: scratch, mountPath: /var/lib/dovetail, subPath: data}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
