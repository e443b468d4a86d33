# A training job with warmfs as a native sidecar (Kubernetes 1.29 or later). The sidecar starts before
# the trainer and stops after it. Only the sidecar holds the store's credentials:
#
#   kubectl create secret generic warmfs-store \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmfs-train
data:
  job.toml: |
    region = "us-east-1"
    allow_other = true
    uid = 1000
    gid = 1000
    metrics = "0.0.0.0:9400"

    [dir.data]
    source = "s3://datasets/imagenet/revision-003"

    [dir.checkpoints]
    source = "s3://runs/resnet-42"
    rw = true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
    spec:
      restartPolicy: Never
      # Covers the trainer's last save and its upload: checkpoint size over upload speed, doubled.
      terminationGracePeriodSeconds: 1800
      initContainers:
        - name: warmfs
          image: registry.example.com/warmfs:0.1.0
          restartPolicy: Always
          args: [mount, --foreground, /etc/warmfs/job.toml, /mnt/job]
          envFrom:
            - secretRef:
                name: warmfs-store
          ports:
            - name: metrics
              containerPort: 9400
          # Holds the trainer back until every directory is mounted.
          startupProbe:
            exec:
              command: [warmfs, status, /mnt/job]
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 3600
          # Bidirectional propagation needs this. It also gives /dev/fuse and passthrough.
          securityContext:
            privileged: true
          # ram_cache is a tenth of the limit. The rest is mostly page cache.
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              memory: 8Gi
          volumeMounts:
            - name: tree
              mountPath: /mnt/job
              mountPropagation: Bidirectional
            - name: config
              mountPath: /etc/warmfs
            - name: cache
              mountPath: /var/cache/warmfs
            - name: spool
              mountPath: /var/lib/warmfs
      containers:
        - name: trainer
          image: registry.example.com/trainer:1
          args: [--data, /job/data, --out, /job/checkpoints]
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
          volumeMounts:
            - name: tree
              mountPath: /job
              mountPropagation: HostToContainer
      volumes:
        - name: tree
          emptyDir: {}
        - name: config
          configMap:
            name: warmfs-train
        # On the host, so that the next pod there starts warm.
        - name: cache
          hostPath:
            path: /var/cache/warmfs
            type: DirectoryOrCreate
        # On the host, so that what a killed pod still owed can be uploaded later.
        - name: spool
          hostPath:
            path: /var/lib/warmfs
            type: DirectoryOrCreate
