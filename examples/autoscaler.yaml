# Workers that spin while their ConfigMap says so. Run `keelson demo` first, for the image; then:
#   kubectl top pods
#   kubectl get hpa --watch
#   kubectl patch configmap worker -p '{"data": {"load": "off"}}'
apiVersion: v1
kind: ConfigMap
metadata:
  name: worker
data:
  load: "on"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: localhost/keelson/demo:1
          args: [sh, -c, 'while :; do read load </config/load; [ "$load" = on ] || /busybox sleep 1; done']
          resources:
            requests: {cpu: 50m}
            limits: {cpu: 100m}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: worker}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 1
  maxReplicas: 3
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown:
      # The default of five minutes suits real loads better.
      stabilizationWindowSeconds: 2
