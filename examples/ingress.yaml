# A web server behind the Ingress controller. Start with `keelson up --publish`, and `keelson demo` for the image; then:
#   curl -H 'Host: shop.example' http://127.0.0.1:8080/
# HTTPS, on port 8443, works once there is a certificate:
#   kubectl create secret tls shop-tls --cert=FILE --key=FILE
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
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
  name: shop
spec:
  selector: {app: shop}
  ports:
    - {name: http, port: 80, targetPort: 8080}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop
spec:
  tls:
    - hosts: [shop.example]
      secretName: shop-tls
  rules:
    - host: shop.example
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: shop
                port: {name: http}
