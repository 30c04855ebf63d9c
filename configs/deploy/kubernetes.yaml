# Not yet applied to a cluster. Push the image of the Dockerfile beside this file, name it below, and make the key:
#   kubectl create secret generic pagemill --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pagemill
spec:
  replicas: 1
  # The old pod releases its GPU first, so one replica is down during an update. With a spare GPU, swap the numbers.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: pagemill}
  template:
    metadata:
      labels: {app: pagemill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 135  # This covers the preStop pause and the shutdown timeout.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: pagemill
          image: pagemill
          args: [Qwen/Qwen3.5-4B, --shutdown-timeout, "120"]
          env:
            - name: PAGEMILL_API_KEY
              valueFrom:
                secretKeyRef: {name: pagemill, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          startupProbe:  # The first start gets half an hour, to download the model.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:  # This is lenient, because /health fails while the server restarts its own engine.
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 30
          lifecycle:
            preStop:  # The pause lets the Service stop routing here before the server starts to drain.
              exec: {command: [sleep, "5"]}
      volumes:
        - {name: cache, emptyDir: {}}  # Use a PersistentVolumeClaim to avoid a download for each new pod.
---
apiVersion: v1
kind: Service
metadata:
  name: pagemill
spec:
  selector: {app: pagemill}
  ports:
    - {name: http, port: 8000, targetPort: http}
