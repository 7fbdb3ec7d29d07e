"""All that the sidecar knows of FastDeploy alone."""
