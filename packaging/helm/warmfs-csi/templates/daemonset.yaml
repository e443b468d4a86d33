{{- $plugin := printf "%s/plugins/csi.warmfs.io" .Values.kubeletDir }}
{{- $registry := printf "%s/plugins_registry" .Values.kubeletDir }}
{{- $shared := list (printf "%s/pods" .Values.kubeletDir) .Values.stateDir }}
{{- $dirs := concat $shared (list $plugin $registry) .Values.cacheDirs }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: warmfs-csi
      app.kubernetes.io/instance: {{ .Release.Name }}
  # The new pod takes the mounts from the old one, and is ready only when it has them all.
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      hostNetwork: {{ .Values.hostNetwork }}
      dnsPolicy: {{ ternary "ClusterFirstWithHostNet" "ClusterFirst" .Values.hostNetwork }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        # It has no liveness probe: its first process restarts the driver, and killing that one would end the mounts.
        - name: driver
          image: {{ .Values.image | quote }}
          args:
            - csi
            - --endpoint=unix://{{ $plugin }}/csi.sock
            - --node-id=$(NODE_NAME)
            - --state-dir={{ .Values.stateDir }}
            - --registration-dir={{ $registry }}
            - --ready-file=/run/warmfs-ready
            - {{ printf "--options=%s" .Values.options | quote }}
            {{- range .Values.cacheDirs }}
            - {{ printf "--options=cache_dir=%q" . | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            privileged: true
          resources: {{ toJson .Values.resources }}
          readinessProbe:
            exec:
              command: [test, -e, /run/warmfs-ready]
            periodSeconds: 2
          lifecycle:
            # Otherwise a server that runs out of memory takes the whole container with it.
            postStart:
              exec:
                command:
                  - sh
                  - -c
                  - echo 0 >"/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/memory.oom.group" || true
          # Each has the same path as on the node.
          volumeMounts:
            {{- range $at, $dir := $dirs }}
            - name: dir-{{ $at }}
              mountPath: {{ $dir | quote }}
              mountPropagation: {{ ternary "Bidirectional" "None" (has $dir $shared) }}
            {{- end }}
      volumes:
        {{- range $at, $dir := $dirs }}
        - name: dir-{{ $at }}
          hostPath:
            path: {{ $dir | quote }}
            type: DirectoryOrCreate
        {{- end }}
