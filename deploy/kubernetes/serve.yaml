# `raykeeper serve` over the claim in archive.yaml. Set the image, then:
#   openssl rand -hex 32 | kubectl create secret generic raykeeper-serve --from-file=token=/dev/stdin
#   kubectl apply -f serve.yaml
#   kubectl port-forward service/raykeeper-serve 8266
# For a bucket, put its URL in RAYKEEPER_ARCHIVE, add its credentials, and remove the volume `archive`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: raykeeper-serve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: raykeeper-serve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: raykeeper-serve
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        supplementalGroups: [100]  # The fsGroup of the pods that write the archive.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: serve
          image: raykeeper:0.1.0  # Built from deploy/Dockerfile, and pushed where your nodes can pull it.
          # Add --allow-host=NAME for each other name that it is reached by, such as an ingress's.
          command: [raykeeper, serve, --host=0.0.0.0, --allow-host=raykeeper-serve]
          env:
            - name: RAYKEEPER_ARCHIVE
              value: /var/lib/raykeeper/archive
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef:
                  name: raykeeper-serve
                  key: token
          ports:
            - name: http
              containerPort: 8266
          readinessProbe:
            httpGet:
              path: /api/authentication_mode
              port: http
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: archive
              mountPath: /var/lib/raykeeper/archive
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: archive
          persistentVolumeClaim:
            claimName: raykeeper-archive
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: raykeeper-serve
spec:
  selector:
    app.kubernetes.io/name: raykeeper-serve
  ports:
    - name: http
      port: 8266
      targetPort: http
