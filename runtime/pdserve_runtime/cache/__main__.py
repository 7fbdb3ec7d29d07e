from pdserve_runtime.cache.owner import main
from pdserve_runtime.launch import run_child

run_child("cache", main)
