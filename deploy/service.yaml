# An address that outlives any one release. To move it, change the instance and apply it again.
apiVersion: v1
kind: Service
metadata:
  name: quadtone
spec:
  selector:
    app.kubernetes.io/part-of: quadtone
    app.kubernetes.io/component: head
    app.kubernetes.io/instance: blue
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}  # for releases that set service.httpPort
