# Build it from packaging/Containerfile.
image: registry.example.com/warmfs:0.1.0
imagePullSecrets: []

kubeletDir: /var/lib/kubelet
# On the node: the mounts, the cache, and the spools, which hold the only copy of files that wait for upload.
stateDir: /var/lib/warmfs-csi
# Further drives for the cache, such as [/nvme0/warmfs, /nvme1/warmfs]. They replace the one in stateDir.
cacheDirs: []
# For every mount, as for `warmfs mount -o`. Each mount has a ram_cache of its own.
options: ram_cache=1G

# Variables for the driver, such as AWS_REGION or AWS_ENDPOINT_URL. Credentials here, or of the service account,
# serve static volumes that have none of their own.
env: []
serviceAccountAnnotations: {}
# The audience of the pod's token, for volumes with a roleArn. Empty asks for no token.
tokenAudience: sts.amazonaws.com

# With it, a volume's `endpoint` can reach whatever the node can.
hostNetwork: false
# A memory limit here is one for all the node's mounts together, with their page cache.
resources:
  requests:
    cpu: 500m
    memory: 1Gi
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# A pod that is deleted with no successor serves its mounts for this long.
terminationGracePeriodSeconds: 1800
