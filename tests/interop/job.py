"""Prints the result of a shuffle and a shipped file.

Given a path, it first waits for that file, and says whether its executors changed meanwhile.
If a file named exceed-memory is in the same directory, one task exceeds its memory limit.
"""

import os
import sys
import time
from pathlib import Path

from helper import remainder
from pyspark import SparkContext

with SparkContext() as spark:

    def list_executors():
        return sorted(set(spark.range(16, numSlices=16).map(lambda _: os.environ["CONTAINER_ID"]).collect()))

    if len(sys.argv) > 1:
        gate_path = Path(sys.argv[1])

        def exceed_memory(_):
            try:
                gate_path.with_name("exceed-memory").unlink()
            except FileNotFoundError:
                return 0
            return len(b"x" * (2 << 30))

        if gate_path.with_name("exceed-memory").exists():
            spark.range(1, numSlices=1).map(exceed_memory).collect()
        while len(before := list_executors()) < 2:
            pass
        gate_path.with_name("ran").touch()
        while not gate_path.exists():
            time.sleep(0.05)
        while len(after := list_executors()) < 2:
            pass
        print("same executors" if before == after else "other executors")

    sums = spark.range(1000, numSlices=4).map(lambda n: (remainder(n), n)).reduceByKey(lambda a, b: a + b).collect()
    shipped = spark.range(1, numSlices=1).map(lambda _: Path("data/word").read_text().strip()).first()
    print("result", sorted(sums), shipped)
