# A model whose licence you have accepted on the Hub, behind an API key. First:
#   kubectl create secret generic hub --from-literal=token=hf_...
#   kubectl create secret generic chat-keys --from-literal=token="$(openssl rand -hex 24)"
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: chat
spec:
  model:
    name: meta-llama/Llama-3.2-1B-Instruct
    maxLength: 8192
    tokenSecret: {name: hub}
  router:
    apiKeySecret: {name: chat-keys}
