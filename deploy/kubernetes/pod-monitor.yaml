# For the Prometheus Operator. It has not run in a cluster.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: outrider
spec:
  jobLabel: app.kubernetes.io/name # the alert rules expect the job "outrider"
  selector:
    matchLabels:
      app.kubernetes.io/name: outrider
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: outrider, key: api-key}
