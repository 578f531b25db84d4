"""Where an evaluation's time goes. It patches timers in, so give it a process of its own."""

import time
from collections import Counter

import robfast
from robfast.engine import loop, pool
from robfast.model.judge import Judge
from robfast.pipeline.stages import Stages

NEARLY_EMPTY = 16  # rows
TIMED = {
    "clean pass": (Judge, "clean_pass"),
    "calibration": (Stages, "calibrate"),
    "tuning": (Stages, "tune"),
    "search passes": (loop, "fused_pass"),
    "steps": (pool.Pool, "step"),
    "attacks' Python": (loop.Engine, "catch_up"),
    "verification": (loop.Engine, "launch_verification"),
}


def shares(load):
    spent, inner = Counter(), [0.0]

    def timed(name, function):
        def wrapper(*arguments):
            inner.append(0.0)
            started = time.perf_counter()
            result = function(*arguments)
            whole = time.perf_counter() - started
            spent[name] += whole - inner.pop()
            inner[-1] += whole
            if name == "search passes" and len(result[0]) <= NEARLY_EMPTY:
                tail.append(whole)
            return result

        return wrapper

    tail = []
    for name, (owner, attribute) in TIMED.items():
        setattr(owner, attribute, timed(name, getattr(owner, attribute)))
    result = timed("the rest", robfast.evaluate)(*load())
    spent["passes in nearly empty batches"] = sum(tail)
    found = {f"{name}, %": round(100 * part / inner[0], 1) for name, part in spent.items()}
    return {"images": len(result.clean), "seconds": inner[0]} | found
