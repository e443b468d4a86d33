# A training job on the CSI driver, with a static volume for the data and an inline one for the checkpoints.
#
#   kubectl create secret generic warmfs-store --from-literal=AWS_REGION=us-east-1 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: v1
kind: PersistentVolume
metadata:
  name: imagenet
spec:
  accessModes: [ReadOnlyMany]
  # Required, and not used.
  capacity:
    storage: 1Gi
  claimRef:
    namespace: default
    name: imagenet
  csi:
    driver: csi.warmfs.io
    volumeHandle: imagenet-revision-003
    readOnly: true
    volumeAttributes:
      source: s3://datasets/imagenet/revision-003
    nodePublishSecretRef:
      namespace: default
      name: warmfs-store
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: imagenet
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: imagenet
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-on-csi
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: registry.example.com/trainer:1
          args: [--data, /data, --out, /checkpoints]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: checkpoints
              mountPath: /checkpoints
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: imagenet
        - name: checkpoints
          csi:
            driver: csi.warmfs.io
            volumeAttributes:
              source: s3://runs/resnet-42
              options: rw,uid=1000
            nodePublishSecretRef:
              name: warmfs-store
