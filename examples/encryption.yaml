# For `keelson apiserver --encryption-provider-config`. This is a file for the API server, not an object to apply.
# Replace the secret, which everybody knows, with the output of `head -c 32 /dev/urandom | base64`, and keep the file private.
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - aesgcm:
          keys:
            - name: first
              secret: cmVwbGFjZS10aGlzLWtleS13aXRoLXlvdXItb3duISE=
      # Reads the Secrets that were stored before. Once the server has started with this file, there are none.
      - identity: {}
