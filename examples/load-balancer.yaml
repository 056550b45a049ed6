# Two web servers behind an address from the pool. Run `keelson demo` first, for the image; then:
#   sudo keelson exec outside -- curl http://10.99.0.150/
apiVersion: apps/v1
kind: Deployment
metadata:
  name: balanced
spec:
  replicas: 2
  selector:
    matchLabels: {app: balanced}
  template:
    metadata:
      labels: {app: balanced}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: localhost/keelson/demo:1
          args: [sh, -c, 'echo "Hello from $HOSTNAME" >/index.html; exec /busybox httpd -f -p 8080']
          readinessProbe:
            tcpSocket: {port: 8080}
---
apiVersion: v1
kind: Service
metadata:
  name: balanced
spec:
  type: LoadBalancer
  # Leave this out to get the lowest free address.
  loadBalancerIP: 10.99.0.150
  ipFamilyPolicy: PreferDualStack
  selector: {app: balanced}
  ports:
    - {port: 80, targetPort: 8080}
