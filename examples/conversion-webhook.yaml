# A custom resource whose versions differ: v1 has spec.address as host:port, and v2 has the two apart. Your own server
# converts between them, behind the Service of admission-webhooks.yaml.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: backends.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Backend, plural: backends}
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig:
        service: {namespace: default, name: extension, path: /convert}
        # caBundle: LS0tLS1CRUdJTi...
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                address: {type: string}
    - name: v2
      served: true
      storage: false
      selectableFields: [{jsonPath: .spec.host}]
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                host: {type: string}
                port: {type: string}
