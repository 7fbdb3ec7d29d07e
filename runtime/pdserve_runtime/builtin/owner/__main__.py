from pdserve_runtime.builtin.launch import run_child
from pdserve_runtime.builtin.owner.main import main

run_child("cache", main)
