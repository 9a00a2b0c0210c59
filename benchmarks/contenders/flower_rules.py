"""Flower's aggregation functions, timed on request: each line names a matrix, a rule, f and a file for the result."""

import json
import sys
import time

import numpy as np
from flwr.server.strategy import aggregate as flower

RULES = {
    "median": lambda results, f: flower.aggregate_median(results),
    "trimmed-mean": lambda results, f: flower.aggregate_trimmed_avg(results, f / len(results)),
    "krum": lambda results, f: flower.aggregate_krum(results, f, to_keep=0),
}

for line in sys.stdin:
    matrix, rule, f, out = json.loads(line)
    rows, seconds = np.load(matrix), []
    for layers in (1, 16):  # Flower works layer by layer, and gets the better of one large one and several
        results = [(np.array_split(row, layers), 1) for row in rows]
        began = time.perf_counter()
        found = RULES[rule](results, f)
        seconds.append(time.perf_counter() - began)
    np.save(out, np.concatenate(found))
    print(min(seconds), flush=True)
