# Checked against Kubernetes' schemas and against the program; it has not run in a cluster.
# Before applying it, push the image and put its name below, and make the key:
#   kubectl create secret generic outrider --from-literal=api-key="$(openssl rand -hex 24)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outrider
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: outrider
  strategy:
    rollingUpdate: # a new pod needs a GPU, and there may be no spare one
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: outrider
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # preStop, then --drain-timeout, and a margin
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: outrider
          image: outrider:0.1.0
          args:
            - --hf-repo=Qwen/Qwen3-1.7B-GGUF:Q8_0
            - --n-gpu-layers=all # so that a pod without a working GPU exits, and does not serve from the CPU
            - --parallel=16
            - --api-key-file=/secrets/api-key
            - --drain-timeout=60
            - --log-format=json
            - --metrics
          ports:
            - name: http
              containerPort: 8080
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              memory: 8Gi # the server reads this, and plans within it
              nvidia.com/gpu: 1
          # /health answers 503 while the model downloads and loads, and when the engine stalls.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # the Service goes on sending requests for a moment
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: cache # each new pod downloads the model; a persistent volume saves that
          emptyDir: {}
        - name: secrets
          secret:
            secretName: outrider
            defaultMode: 288 # 0440
---
apiVersion: v1
kind: Service
metadata:
  name: outrider
spec:
  selector:
    app.kubernetes.io/name: outrider
  sessionAffinity: ClientIP # a conversation's prefix is cached by one pod
  ports:
    - name: http
      port: 8080
      targetPort: http
---
# It needs the metric from Prometheus: see pod-monitor.yaml and adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: outrider
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: outrider
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: outrider_load_ratio # running and queued sequences over --parallel; above 1, requests wait
        target:
          type: AverageValue
          averageValue: 750m
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600 # a pod takes minutes to come back, and comes with an empty cache
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outrider
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: outrider
