"""The supervisor of a FastDeploy that runs in another container of the same pod."""
