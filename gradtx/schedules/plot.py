"""Plotting a schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import Schedule
from gradtx.rule.fields import as_count, as_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = object  # Lets the annotations resolve without importing Matplotlib, which is optional.

_POINTS = 2000


def plot_schedule(schedule: Schedule, steps: int, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plots a schedule with Matplotlib, to check its shape before training.

    It needs the ``plot`` extra, and evaluates the schedule at up to 2,000 evenly spaced steps.

    Args:
        schedule: A schedule, or any function of the step that ``jax.vmap`` can map.
        steps: The last step to plot. The plot starts at step 0.
        ax: The Matplotlib axes to draw on. By default, the current axes.
        style: Keyword arguments for ``ax.plot``, such as ``label="cosine"``.

    Returns:
        The axes.

    Examples:
        Draw on axes of your own. Without ``ax``, call ``matplotlib.pyplot.show()`` afterward.

        >>> import gradtx
        >>> from matplotlib.figure import Figure
        >>> schedule = gradtx.linear_schedule(1.0, 0.0, transition_steps=4)
        >>> ax = gradtx.plot_schedule(schedule, 5, ax=Figure().subplots(), label="linear")
        >>> print(ax.lines[0].get_ydata())
        [1.   0.75 0.5  0.25 0.   0.  ]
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
