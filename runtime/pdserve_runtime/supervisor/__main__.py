from pdserve_runtime import pid_one

pid_one.run("pdserve_runtime.supervisor.main")
