# The PDDeployment `chat` from outside the cluster. Set its router.apiKeySecret first.
# Metrics are on another port, which the Service does not have.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: chat
  annotations: # for NGINX, whose defaults would hold streams back and cut long answers
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "1800"
    nginx.ingress.kubernetes.io/proxy-body-size: 16m
spec:
  ingressClassName: nginx # or your controller's
  rules:
    - host: chat.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service:
                name: chat
                port: {name: http}
