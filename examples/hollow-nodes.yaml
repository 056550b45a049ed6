# Pods for simulated nodes: `keelson up --hollow-nodes 3`. No image is pulled and nothing runs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crowd
spec:
  replicas: 12
  selector:
    matchLabels: {app: crowd}
  template:
    metadata:
      labels: {app: crowd}
    spec:
      nodeSelector:
        keelson.dev/simulated: "true"
      initContainers:
        - name: setup
          image: example.com/setup:1
      containers:
        - name: web
          image: example.com/web:1
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          readinessProbe:
            httpGet: {path: /, port: 8080}
          livenessProbe:
            tcpSocket: {port: 8080}
