"""A table of an optimizer's stages."""

import dataclasses
import html
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradtx import dtypes
from gradtx.core.catch_up.clock import CLOCK
from gradtx.core.flow import Flow
from gradtx.core.foreign import as_transform
from gradtx.core.nested import Keys
from gradtx.core.transformation import Stage, Transform
from gradtx.core.value import arguments_of, is_default, shown
from gradtx.paths import Leaves, Path, PyTree, join

_HEADINGS = "Stage", "Hyperparameters", "Leaves", "State"


@dataclasses.dataclass(frozen=True)
class Row:
    """One stage. ``depth`` counts the wrappers around it. ``nbytes`` leaves out what it wraps."""

    name: str
    depth: int
    settings: str
    leaves: tuple[str, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as text, and shows as HTML in a notebook."""

    rows: tuple[Row, ...]
    leaf_count: int
    parameter_count: int

    @property
    def nbytes(self) -> int:
        """The size of the whole state."""
        return sum(row.nbytes for row in self.rows)

    def __repr__(self) -> str:
        table = [_HEADINGS, *(self._cells(row, "  ") for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        return "\n".join([*lines, self._total()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any) -> str:
            inner = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in cells)
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(line("td", self._cells(row, "\N{EM SPACE}")) for row in self.rows)
        return f"<table>{line('th', _HEADINGS)}{body}</table><p>{self._total()}</p>"

    def _cells(self, row: Row, indent: str) -> tuple[str, ...]:
        more = f" and {len(row.leaves) - 3} more" * (len(row.leaves) > 3)
        leaves = ", ".join(row.leaves[:3]) + more or "none"
        leaves = "all" if len(row.leaves) == self.leaf_count else leaves
        return indent * row.depth + row.name, row.settings, leaves, f"{row.nbytes:,} B"

    def _total(self) -> str:
        each = self.nbytes / max(self.parameter_count, 1)
        return (
            f"{self.nbytes:,} bytes of state for {self.parameter_count:,} parameters: "
            f"{each:.2f} each"
        )


def summary(tx: Any, params: PyTree) -> Summary:
    """Each stage with its hyperparameters, the leaves that it acts on and the bytes of its state.

    ``params`` may hold ``jax.ShapeDtypeStruct``. Nothing is allocated.

    >>> import gradtx
    >>> summary(gradtx.sgd(0.1, 0.9), {"w": jax.ShapeDtypeStruct((1000,), "float32")})
    Stage                   Hyperparameters    Leaves  State
    trace                   decay=0.9          all     4,032 B
    scale_by_learning_rate  learning_rate=0.1  all     16 B
    4,048 bytes of state for 1,000 parameters: 4.05 each
    """
    transform, leaves, flow = (
        as_transform(tx, "summary: tx"),
        Leaves(params),
        Flow.of_params(params),
    )
    trained = {leaf.path: leaf.param for leaf in flow}
    state = jax.eval_shape(lambda x: transform.init(leaves.rebuild({**leaves, **x})), trained)
    arrays = ((path, x) for path, x in Leaves(state).items() if x is not None)
    sizes = {path: x.size * x.dtype.itemsize for path, x in arrays}
    count = sum(math.prod(dtypes.shape_of(param)) for param in trained.values())
    return Summary(tuple(_rows(transform, flow, sizes, (), 0)), len(trained), count)


def _rows(tx: Transform, flow: Flow, sizes: dict[Path, int], at: Keys, depth: int) -> Iterator[Row]:
    def below(keys: Keys) -> int:
        return sum(size for path, size in sizes.items() if path[: len(keys)] == keys)

    def names(flow: Flow) -> tuple[str, ...]:
        return tuple(join(leaf.path) for leaf in flow)

    pipeline = tx.pipeline()
    if pipeline.clock:
        yield Row(CLOCK, depth, "", names(flow), below((*at, CLOCK)))
    for name, stage in pipeline.stages.items():
        keys = (*at, *pipeline.place(name))
        own = below(keys) - sum(below(keys + inner) for inner in stage.inners())
        yield Row(name, depth, _settings(stage), names(stage.acts_on(flow)), own)
        flows = stage.inner_flows(flow)
        for inner_keys, inner in stage.inners().items():
            labelled = len(flows) > 1
            if labelled:
                yield Row(join(inner_keys), depth + 1, "", names(flows[inner_keys]), 0)
            yield from _rows(
                inner, flows[inner_keys], sizes, keys + inner_keys, depth + 1 + labelled
            )


def _settings(stage: Stage) -> str:
    settings = []
    for field in arguments_of(stage):
        value = getattr(stage, field.name)
        plain = isinstance(value, int | float | np.dtype) or field.metadata.get("live")
        if plain and (isinstance(value, float) or not is_default(field, value)):
            settings.append(f"{field.name}={shown(value)}")
    return ", ".join(settings)
