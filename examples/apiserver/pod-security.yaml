# For `keelson apiserver --admission-control-config-file`: the standards of namespaces that have no labels of their own.
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration:
      apiVersion: pod-security.admission.config.k8s.io/v1
      kind: PodSecurityConfiguration
      defaults:
        enforce: baseline
        enforce-version: latest
        warn: restricted
      exemptions:
        namespaces: [kube-system]
        usernames:
          # - alice
        runtimeClasses: []
