"""Timing contenders that take turns."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np

SECONDS_A_TURN = 0.15

Contender = Callable[[Any], Callable[[], Any]]
"""Takes a batch and returns the step to time, which waits for its result."""


def machine() -> str:
    versions = []
    for name in "jax", "optax", "torch", "fbgemm-gpu-cpu", "fbgemm-gpu":
        try:
            versions.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    device = jax.devices()[0].device_kind
    python = platform.python_version()
    return ", ".join([device, f"{os.cpu_count()} cores", f"Python {python}", *versions])


def race(
    contenders: Mapping[str, Contender | None],
    next_batch: Callable[[], Any] = lambda: None,
    rounds: int = 20,
) -> dict[str, np.ndarray]:
    """Returns the median milliseconds of each turn, in which every step has a new batch.

    A peer is ``None`` if it is not installed.
    """
    present = {name: each for name, each in contenders.items() if each is not None}

    def timed(name: str) -> float:
        step = present[name](next_batch())
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in present}
    for name in [*present] * 3:
        timed(name)
    for _ in range(rounds):
        for name in present:
            turn, deadline = [], time.perf_counter() + SECONDS_A_TURN
            while time.perf_counter() < deadline:
                turn.append(timed(name))
            times[name].append(float(np.median(turn)))
    return {name: 1e3 * np.array(seconds) for name, seconds in times.items()}


def report(title: str, times: Mapping[str, Any], *ratios: tuple[str, str]) -> None:
    """Prints each contender's times, and the median of the ratios of times from the same round."""
    print(f"\n{title}")
    for name, each in times.items():
        low, median, high = np.percentile(each, [25, 50, 75])
        print(f"  {name:28}{median:10.3f} ms (quartiles {low:.3f} to {high:.3f})")
    for above, below in ratios:
        if above in times and below in times:
            print(f"  {above} / {below}: {np.median(np.divide(times[above], times[below])):.2f}")
