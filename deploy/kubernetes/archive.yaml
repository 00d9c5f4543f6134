# The claim that `raykeeper inject` and serve.yaml use unless told otherwise.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raykeeper-archive
spec:
  accessModes: [ReadWriteMany]  # Pods on every node write to it.
  # storageClassName: a class that offers ReadWriteMany, if the default one does not
  resources:
    requests:
      storage: 20Gi
