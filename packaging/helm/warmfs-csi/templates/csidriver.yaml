apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.warmfs.io
spec:
  attachRequired: false
  # The driver keeps pods apart by their namespace and service account.
  podInfoOnMount: true
  # Repeated calls bring new tokens, and changes to a Secret.
  requiresRepublish: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent, Ephemeral]
  {{- with .Values.tokenAudience }}
  tokenRequests:
    - audience: {{ . | quote }}
      # Also how long the driver can upload for a pod that has been deleted.
      expirationSeconds: 86400
  {{- end }}
