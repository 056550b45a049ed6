# A custom resource with validation rules in CEL. To see one refuse a change:
#   kubectl patch pool web --type merge -p '{"spec": {"min": 9}}'
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pools.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Pool, plural: pools}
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
              required: [min, max]
              x-kubernetes-validations:
                - rule: self.min <= self.max
                  messageExpression: "'min is ' + string(self.min) + ', which is more than max (' + string(self.max) + ')'"
                  fieldPath: .min
              properties:
                min: {type: integer}
                max: {type: integer}
                zone:
                  type: string
                  x-kubernetes-validations: [{rule: self == oldSelf, message: zone cannot change}]
                memory:
                  type: string
                  maxLength: 20
                  x-kubernetes-validations: [{rule: "quantity(self).isLessThan(quantity('1Ti'))"}]
---
# kubectl learns of the kind from the definition, so the first `kubectl apply` may have to be repeated.
apiVersion: example.com/v1
kind: Pool
metadata:
  name: web
  namespace: default
spec: {min: 1, max: 5, zone: east, memory: 4Gi}
