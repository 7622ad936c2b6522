# The policy is mounted as a folder: with subPath, an edit of the ConfigMap would not reach a pod.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fairqueue-urgent
spec:
  # No replicas: keda.yaml sets them.
  selector:
    matchLabels: {app: fairqueue-urgent}
  template:
    metadata:
      labels: {app: fairqueue-urgent}
    spec:
      # Longer than the longest task, for the warm shutdown.
      terminationGracePeriodSeconds: 300
      containers:
        - name: urgent
          image: fairqueue-fleet:0.2.0
          args: [worker, --concurrency, "4", --loglevel, INFO]
          env:
            - name: POLICY_FILE
              value: /policy/fairqueue.toml
            - name: REDIS_URL
              valueFrom:
                secretKeyRef: {name: fairqueue, key: redis-url}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          volumeMounts:
            - {name: policy, mountPath: /policy}
      volumes:
        - name: policy
          configMap: {name: fairqueue-policy}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fairqueue-patient
spec:
  replicas: 1
  selector:
    matchLabels: {app: fairqueue-patient}
  template:
    metadata:
      labels: {app: fairqueue-patient}
    spec:
      # Longer than the longest task, for the warm shutdown.
      terminationGracePeriodSeconds: 300
      containers:
        - name: patient
          image: fairqueue-fleet:0.2.0
          args: [worker, bulk, --loglevel, INFO]
          env:
            - name: POLICY_FILE
              value: /policy/fairqueue.toml
            - name: REDIS_URL
              valueFrom:
                secretKeyRef: {name: fairqueue, key: redis-url}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          volumeMounts:
            - {name: policy, mountPath: /policy}
      volumes:
        - name: policy
          configMap: {name: fairqueue-policy}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fairqueue-exporter
spec:
  replicas: 1
  selector:
    matchLabels: {app: fairqueue-exporter}
  template:
    metadata:
      labels: {app: fairqueue-exporter}
    spec:
      containers:
        - name: exporter
          image: fairqueue-fleet:0.2.0
          args: [exporter, --bind, 0.0.0.0, --port, "9818"]
          env:
            - name: POLICY_FILE
              value: /policy/fairqueue.toml
            - name: REDIS_URL
              valueFrom:
                secretKeyRef: {name: fairqueue, key: redis-url}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          ports:
            - {name: metrics, containerPort: 9818}
          readinessProbe:
            tcpSocket: {port: metrics}
          volumeMounts:
            - {name: policy, mountPath: /policy}
      volumes:
        - name: policy
          configMap: {name: fairqueue-policy}
---
apiVersion: v1
kind: Service
metadata:
  name: fairqueue-exporter
spec:
  selector: {app: fairqueue-exporter}
  ports:
    - {name: metrics, port: 9818, targetPort: metrics}
