"""The namespace cluster's addresses and files. The addresses exist only inside its namespace."""

from pdserve_dev import paths

NODE_NAME = "pdserve"
NODE_IP = "10.244.0.1"
POD_NETWORK = "10.244.0.0/24"
SERVICE_NETWORK = "10.96.0.0/24"
API_SERVICE_IP = "10.96.0.1"
BRIDGE = "cni0"

PKI = paths.STATE / "pki"
CONFIG = paths.STATE / "config"
VAR_LIB = paths.STATE / "lib"  # the node's /var/lib
PID_FILE = paths.STATE / "init.pid"
CGROUPS_FILE = paths.STATE / "cgroups"
BOOTED_FILE = paths.STATE / "booted"
INIT_LOG = paths.LOGS / "init.log"

PAUSE_IMAGE = "localhost/pdserve/pause:dev"
