# Has your own server answer for /apis/weather.example.com/v1.
#
# Run it in the namespace `default`, in pods labelled app=extension, on port 8443, with a certificate for
# extension.default.svc. It learns whose X-Remote-* headers to believe from the ConfigMap
# kube-system/extension-apiserver-authentication, which the role extension-apiserver-authentication-reader may read.
apiVersion: v1
kind: Service
metadata:
  name: extension
  namespace: default
spec:
  selector: {app: extension}
  ports: [{port: 443, targetPort: 8443}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.weather.example.com
spec:
  group: weather.example.com
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: default, name: extension}
  # The authority of the server's certificate, as PEM in base64.
  # caBundle: LS0tLS1CRUdJTi...
