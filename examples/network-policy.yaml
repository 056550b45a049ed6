# A database that only the web pods may reach, and web pods that may reach nothing but it and DNS.
# The image comes from `keelson demo`.
#
#   kubectl apply -f examples/network-policy.yaml
#   kubectl -n shop exec web -- /busybox wget -qO- db                            # answers
#   kubectl -n shop exec stranger -- /busybox timeout 2 /busybox wget -qO- db    # times out
#   keelson proxy explain "$(kubectl -n shop get service db -o jsonpath='{.spec.clusterIP}'):80" --from shop/stranger
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: db}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: web}
      ports:
        - port: http
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: web}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app: db}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec:
  selector: {app: db}
  ports:
    - {port: 80, targetPort: http}
---
apiVersion: v1
kind: Pod
metadata: {name: db, namespace: shop, labels: {app: db}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/keelson/demo:1
      args: [sh, -c, "echo rows >/index.html; exec /busybox httpd -f -p 8080"]
      ports:
        - {name: http, containerPort: 8080}
      readinessProbe:
        httpGet: {port: http}
        periodSeconds: 1
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, image: "localhost/keelson/demo:1", args: [sleep, "86400"]}
---
apiVersion: v1
kind: Pod
metadata: {name: stranger, namespace: shop}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: main, image: "localhost/keelson/demo:1", args: [sleep, "86400"]}
