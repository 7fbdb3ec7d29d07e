apiVersion: v2
name: pdserve
description: An operator for LLM serving with prefill and decode on separate pods
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
