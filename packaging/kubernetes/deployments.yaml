apiVersion: apps/v1
kind: Deployment
metadata: {name: langbot-box, namespace: langbot}
spec:
  # The old daemon must have stopped before the new one can take its sessions over.
  strategy: {type: Recreate}
  template:
    spec:
      $patch: replace
      serviceAccountName: langbox
      terminationGracePeriodSeconds: 1260 # Running commands may take ten minutes, and so may the last sync.
      containers:
        - name: langbot-box
          image: langbox
          command: [/usr/bin/langbox, serve, --host, 0.0.0.0]
          ports:
            - {name: box-rpc, containerPort: 5410}
          env:
            - name: LANGBOT_BOX_CONTROL_TOKEN
              valueFrom: {secretKeyRef: {name: langbot-box-control, key: token}}
            - {name: LANGBOX_AGENT_IMAGE, value: langbox}
            - {name: LANGBOX_STATE_DIR, value: /data/state}
            - {name: LANGBOX_SOCKET, value: /data/langbox.sock}
          securityContext:
            # LangBot runs as root, and only the owner can read its files.
            runAsUser: 0
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {memory: 64Mi, cpu: 50m}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: box-root, mountPath: /app/data/box}
            - {name: state, mountPath: /data}
            - {name: config, mountPath: /etc/langbox}
            - {name: tmp, mountPath: /tmp}
          livenessProbe:
            httpGet: {path: /healthz, port: box-rpc}
            timeoutSeconds: 5
            failureThreshold: 12 # the daemon listens only after a takeover
          # Not /readyz: while no new pod can start, LangBot must still reach its sessions, and show the cause.
          readinessProbe:
            httpGet: {path: /healthz, port: box-rpc}
            periodSeconds: 5
            timeoutSeconds: 5
      volumes:
        - {name: box-root, persistentVolumeClaim: {claimName: langbot-box}}
        - {name: state, persistentVolumeClaim: {claimName: langbox-state}}
        - {name: config, configMap: {name: langbox}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: langbot, namespace: langbot}
spec:
  template:
    spec:
      # The hook gives each chat its own workspace.
      initContainers:
        - name: langbox-hook
          image: langbox
          command: [cp, /hook/sitecustomize.py, /opt/langbox]
          volumeMounts:
            - {name: langbox-hook, mountPath: /opt/langbox}
      containers:
        - name: langbot
          env:
            - {name: PYTHONPATH, value: /opt/langbox}
          volumeMounts:
            - {name: langbox-hook, mountPath: /opt/langbox, readOnly: true}
      volumes:
        - {name: langbox-hook, emptyDir: {}}
        - name: box-root
          hostPath: null
          persistentVolumeClaim: {claimName: langbot-box}
