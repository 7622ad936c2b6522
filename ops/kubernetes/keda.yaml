# Replaces KEDA's `redis` trigger, whose LLEN is always 0 on a fair queue.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: fairqueue-urgent
spec:
  scaleTargetRef:
    name: fairqueue-urgent
  minReplicaCount: 1
  maxReplicaCount: 20
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Age falls only some time after pods are added, so add them in steps.
        scaleUp:
          policies:
            - {type: Percent, value: 100, periodSeconds: 60}
  triggers:
    # Grow while the oldest task has waited more than a third of the queue's alert_age of 1m.
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(fairqueue_oldest_age_seconds{queue="celery"})
        threshold: "20"
        # With Redis or the exporter down there is no age, which must not be read as 0.
        ignoreNullValues: "false"
    # A pool that keeps up has an age of 0. Keep a pod of four slots for every three busy ones.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        query: max(rate(fairqueue_worker_seconds_total{queue="celery"}[2m]))
        threshold: "3"
        ignoreNullValues: "false"
