# A pod with a disk and an inline volume from one CSI driver. Put the name of your own driver in place of
# folders.example.com, and leave the CSIDriver object to its installation. With a StorageClass, the driver's provisioner
# makes the PersistentVolume for you.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: folders.example.com
spec:
  podInfoOnMount: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent, Ephemeral]
  tokenRequests: [{audience: folders}]
  requiresRepublish: true
---
apiVersion: v1
kind: Secret
metadata:
  name: storage-login
stringData:
  user: demo
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: disk
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  mountOptions: [noatime]
  csi:
    driver: folders.example.com
    volumeHandle: disk-1
    nodeStageSecretRef: {namespace: default, name: storage-login}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: disk
spec:
  storageClassName: ""
  volumeName: disk
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: writer
spec:
  securityContext: {runAsUser: 1000, fsGroup: 2000}
  containers:
    - name: main
      image: localhost/keelson/demo:1
      args: [sh, -c, "echo kept >/data/note; trap exit TERM; /busybox sleep 86400 & wait"]
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: scratch, mountPath: /scratch}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: disk}
    - name: scratch
      csi:
        driver: folders.example.com
        volumeAttributes: {size: 10Mi}
        nodePublishSecretRef: {name: storage-login}
