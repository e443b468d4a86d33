apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
# The driver never calls the API.
automountServiceAccountToken: false
