# Shows the ConfigMaps of namespaces labelled example.com/reviewed=true to your own server.
#
# Run it in the namespace `default`, in pods labelled app=extension, on port 8443, with a certificate for
# extension.default.svc. Put that certificate's authority, as PEM in base64, into each caBundle.
apiVersion: v1
kind: Service
metadata:
  name: extension
  namespace: default
spec:
  selector: {app: extension}
  ports: [{port: 443, targetPort: 8443}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: example
webhooks:
  - name: defaults.example.com
    clientConfig:
      service: {namespace: default, name: extension, path: /mutate}
      # caBundle: LS0tLS1CRUdJTi...
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    namespaceSelector:
      matchLabels: {example.com/reviewed: "true"}
    reinvocationPolicy: IfNeeded
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    admissionReviewVersions: [v1]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: example
webhooks:
  - name: policy.example.com
    clientConfig:
      service: {namespace: default, name: extension, path: /validate}
      # caBundle: LS0tLS1CRUdJTi...
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    namespaceSelector:
      matchLabels: {example.com/reviewed: "true"}
    matchConditions:
      - name: not-the-controllers
        expression: "!request.userInfo.username.startsWith('system:')"
    failurePolicy: Fail
    timeoutSeconds: 2
    sideEffects: None
    admissionReviewVersions: [v1]
