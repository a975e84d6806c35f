"""Runs the benchmark's commands on HyperQueue. Each line of stdin gets one of stdout."""

import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

TIMEOUT_NANOS = 10**10

# Its server prints a table.
stdout = os.dup(1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

with open(stdout, "w", buffering=1) as responses, LocalCluster() as cluster:
    cluster.start_worker(WorkerConfig(cores=16))
    client = cluster.client()
    print(version("hyperqueue"), file=responses)
    for line in sys.stdin:
        command, count, stamp, file = line.split()
        job = Job()
        for _ in range(int(count) - 1):
            job.program(["/bin/true"], stdout=None, stderr=None)
        # Its wait polls once a second, so the time comes from the last task.
        job.program([stamp, file], stdout=None, stderr=None, priority=-1)
        # A launch that closely follows another often waits 20 ms for its scheduler.
        time.sleep(0.05)
        start_nanos = time.time_ns()
        submitted = client.submit(job)
        if command == "many":
            if not client.wait_for_jobs([submitted]):
                raise RuntimeError("a task failed")
            print(int(Path(file).read_text()) - start_nanos, file=responses)
        else:
            while not Path(file).exists() and time.time_ns() - start_nanos < TIMEOUT_NANOS:
                time.sleep(0.02)
            print(start_nanos, file=responses)
