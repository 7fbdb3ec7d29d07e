"""The operator that turns a PDDeployment into pods."""
