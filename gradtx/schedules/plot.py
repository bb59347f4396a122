"""Drawing a schedule."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.aliases import Schedule
from gradtx.core.spec.fields import as_count, as_function

_POINTS = 2000


def plot_schedule(schedule: Schedule, steps: int, *, ax: Any = None, **style: Any) -> Any:
    """Draws a schedule from step 0 to ``steps``, and returns the axes. It needs the ``plot`` extra.

    Args:
        ax: Matplotlib axes to draw on. By default the current ones.
        style: Passed to ``ax.plot``, as in ``label="cosine"``.
    """
    as_function(schedule, "plot_schedule: schedule")
    last = as_count(steps, "plot_schedule: steps")
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot_schedule needs Matplotlib: pip install matplotlib.") from None
        ax = pyplot.gca()
    counts = np.unique(np.linspace(0, last, _POINTS).round().astype(int))
    values = jax.vmap(schedule)(jnp.asarray(counts))
    ax.plot(counts, values, **style)
    ax.set(xlabel="step", ylabel="value")
    return ax
