# A web server on port 8080 of its node. Use it with "kubectl apply", or as a
# static pod.
apiVersion: v1
kind: Pod
metadata:
  name: hello
  labels:
    app: hello
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: docker.io/library/busybox:1
      command:
        - sh
        - -c
        - mkdir -p /www && echo "hello from $(hostname)" > /www/index.html && exec httpd -f -p 80 -h /www
      ports:
        - containerPort: 80
          hostPort: 8080
