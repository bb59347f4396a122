"""Tests and times gradtx on JAX's default device. It needs JAX, NumPy and chex, and no network.

A TPU belongs to the first process that opens it. So the main process creates no array, and leaves
even the list of checks to others, which run one after another there.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share the device.

import jax

MAX_WORKERS = 16


def replay(case):
    import gradtx
    from tests import recorded

    recorded.replay(gradtx.from_config(case["config"], case["dialect"]), case)


@functools.cache
def all_checks():
    """Each is a group, a name, a function and its argument. The groups take turns."""
    from gradtx.optimizers.recipe import Optimizer
    from tests import contract, recorded
    from tests.catalogue import name
    from tests.devices import reruns

    optimizers_first = sorted(contract.CASES, key=lambda tx: not isinstance(tx, Optimizer))
    groups = (
        [("Bit-identical reruns", x, reruns.check, x) for x in reruns.CASES],
        [("Contract", name(tx), contract.check, tx) for tx in optimizers_first],
        [
            ("Recorded trajectories", f"{x['dialect']} {x['name']}", replay, x)
            for x in recorded.imported_cases()
        ],
    )
    return [check for turn in itertools.zip_longest(*groups) for check in turn if check]


def run_numbered(number):
    _, _, function, argument = all_checks()[number]
    function(argument)


def survey():
    """The device's platform, and the checks in a form that holds no array."""
    checks = [(x[0], x[1], run_numbered, n) for n, x in enumerate(all_checks())]
    return jax.default_backend(), checks


def in_another_process(function):
    """The process has ended, and given the device back, when this returns."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function)


def worker_count(platform, asked):
    return 1 if platform == "tpu" else asked


def start_worker():
    # Compiling is most of the work. Without LLVM's optimizations, two CPU cores finish in time.
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)


def run_check(check):
    """Its group, and the report of its failure or ``None``."""
    group, title, function, argument = check
    try:
        function(argument)
    except Exception:
        return group, f"FAILED {group}: {title}\n{traceback.format_exc(limit=-3)}"
    finally:
        # Each compiled program takes memory maps, of which Linux allows a process 65,530.
        if next(_checks_run) % 40 == 0:
            jax.clear_caches()
    return group, None


_checks_run = itertools.count(1)


def run_checks(checks, workers, deadline):
    """Counts each group's checks by outcome. Those unfinished at the deadline are "not run"."""
    outcomes = collections.defaultdict(collections.Counter)
    for group, *_ in checks:
        outcomes[group]["not run"] += 1
    with multiprocessing.get_context("spawn").Pool(workers, start_worker) as pool:
        results = pool.imap_unordered(run_check, checks)
        for _ in checks:
            try:
                group, failure = results.next(max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                break
            outcomes[group].update({"not run": -1, "failed" if failure else "passed": 1})
            if failure:
                print(failure, flush=True)
    return outcomes


def timing_table():
    from benchmarks.device_table import table  # The workers need not import optax or PyTorch.

    return "\n".join(table())


def main():
    parser = argparse.ArgumentParser("make check-device", description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5, help="when to stop (default: 7.5)")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), MAX_WORKERS))
    parser.add_argument("--first", type=int, help="run only this many checks, and time nothing")
    args, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as kernels:
        os.environ.setdefault("GRADTX_CACHE_DIR", kernels)
        platform, checks = in_another_process(survey)
        if args.first is None:
            print("Timing the steps. Nothing else should run on this machine.", flush=True)
            print(f"\n{in_another_process(timing_table)}\n", flush=True)
        workers = worker_count(platform, args.workers)
        print(f"Checking the results, with {workers} workers.", flush=True)
        outcomes = run_checks(checks[: args.first], workers, start + 60 * args.minutes)
    for group, counts in outcomes.items():
        print(f"{group}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items() if n))
    print(f"It took {time.monotonic() - start:.0f} s.")
    if any(counts["not run"] for counts in outcomes.values()):
        print("To run the rest, allow more time: make check-device ARGS='--minutes 30'")
    sys.exit(any(counts["failed"] or not counts["passed"] for counts in outcomes.values()))


if __name__ == "__main__":
    main()
