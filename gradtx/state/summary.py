"""``summary``: a table of an optimizer's stages, their memory and their back ends."""

from __future__ import annotations

import dataclasses
import html
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from gradtx.base import dtypes
from gradtx.base.aliases import Params, Selector, TransformationLike
from gradtx.base.paths import Leaves, Path, join
from gradtx.base.selectors import freeze_selector
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.engine.flow import Flow
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.stage import Stage
from gradtx.rule.value import arguments_of, is_default, shown
from gradtx.sparse.autodiff import Sparsity
from gradtx.state.backends import Backend, backends

_HEADINGS = "Stage", "Hyperparameters", "Leaves", "State"


@dataclasses.dataclass(frozen=True)
class Row:
    """One stage in a ``Summary``.

    Attributes:
        name: The stage's key in the state.
        depth: The indentation: how many wrappers and group labels enclose the stage.
        settings: The stage's hyperparameters, as text.
        leaves: The paths of the parameters that the stage acts on.
        nbytes: The size of the stage's state, without that of any stages that it wraps.
    """

    name: str
    depth: int
    settings: str
    leaves: tuple[str, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The result of ``summary``. It prints as a table, and shows as HTML in a notebook.

    Attributes:
        rows: One row for each stage and for each group's label.
        leaf_count: The number of trained arrays.
        parameter_count: The number of elements in those arrays.
        backends: Each leaf's back end, by path.
        steps: From ``TrainState.summary``, whether each leaf's step is sparse and why, by path.
    """

    rows: tuple[Row, ...]
    leaf_count: int
    parameter_count: int
    backends: Mapping[str, Backend] = dataclasses.field(default_factory=dict, hash=False)
    steps: Mapping[str, Sparsity] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def nbytes(self) -> int:
        """The size of the whole state, in bytes."""
        return sum(row.nbytes for row in self.rows)

    def __repr__(self) -> str:
        stages = _as_text([_HEADINGS, *(self._cells(row, "  ") for row in self.rows)])
        return "\n".join([stages, self._total(), *map(_as_text, self._leaf_tables())])

    def _repr_html_(self) -> str:
        stages = _as_html([_HEADINGS, *(self._cells(row, "\N{EM SPACE}") for row in self.rows)])
        return f"{stages}<p>{self._total()}</p>{''.join(map(_as_html, self._leaf_tables()))}"

    def _cells(self, row: Row, indent: str) -> tuple[str, ...]:
        name = indent * row.depth + row.name
        return name, row.settings, self._listed(row.leaves), f"{row.nbytes:,} B"

    def _leaf_tables(self) -> list[list[tuple[str, ...]]]:
        backends = {path: (x.name, x.reason) for path, x in self.backends.items()}
        steps = {
            path: ("sparse" if x.sparse else "dense", x.reason) for path, x in self.steps.items()
        }
        tables = [self._grouped("Back end", backends)]
        return [*tables, self._grouped("Step", steps)] if steps else tables

    def _grouped(self, title: str, cases: Mapping[str, tuple[str, str]]) -> list[tuple[str, ...]]:
        groups: dict[tuple[str, str], list[str]] = {}
        for path, case in cases.items():
            groups.setdefault(case, []).append(path)
        rows = ((name, self._listed(paths), reason) for (name, reason), paths in groups.items())
        return [(title, "Leaves", "Why"), *rows]

    def _listed(self, leaves: Sequence[str]) -> str:
        if len(leaves) == self.leaf_count:
            return "all"
        return ", ".join(leaves[:3]) + f" and {len(leaves) - 3} more" * (len(leaves) > 3) or "none"

    def _total(self) -> str:
        each = self.nbytes / max(self.parameter_count, 1)
        return (
            f"{self.nbytes:,} bytes of state for {self.parameter_count:,} parameters: "
            f"{each:.2f} each"
        )


def _as_text(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _as_html(table: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in cells)
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(line("td", cells) for cells in table[1:])
    return f"<table>{line('th', table[0])}{body}</table>"


def summary(tx: TransformationLike, params: Params, *, sparse: Selector = False) -> Summary:
    """Tabulates each stage's hyperparameters, leaves and memory, and each leaf's back end.

    Use it before training, to check that masks and partitions pick the right parameters, and to see
    how large the state will be. No array is allocated.

    A leaf's back end is the one that ``train_step`` and ``apply_gradients`` use by default: a
    native CPU kernel, or XLA, with the reason.

    Args:
        tx: The optimizer.
        params: The parameters, as arrays or as ``jax.ShapeDtypeStruct``.
        sparse: The parameters that will get ``SparseRows`` gradients, which use other kernels: a
            glob such as ``"*/embedding"``, a list of globs, a pytree of booleans, or a function
            that returns one. By default, none.

    Returns:
        An object that prints as a table, and shows as HTML in a notebook. Its ``nbytes`` is the
        size of the state, ``rows`` has the stages, and ``backends[path]`` has a leaf's ``name``,
        ``reason`` and C++ ``source``.

    Examples:
        >>> import jax, gradtx
        >>> params = {"w": jax.ShapeDtypeStruct((1000,), "float32")}
        >>> gradtx.summary(gradtx.sgd(0.1, momentum=0.9), params)  # doctest: +ELLIPSIS
        Stage                   Hyperparameters    Leaves  State
        trace                   decay=0.9          all     4,032 B
        scale_by_learning_rate  learning_rate=0.1  all     16 B
        4,048 bytes of state for 1,000 parameters: 4.05 each
        Back end  Leaves  Why
        ...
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
    rows = tuple(_rows(pipeline_of(transform), flow, sizes, (), 0))
    where = backends(transform, params, state, freeze_selector(sparse, "summary: sparse"))
    return Summary(rows, len(trained), count, where)


def _rows(
    pipeline: Pipeline, flow: Flow, sizes: dict[Path, int], at: Keys, depth: int
) -> Iterator[Row]:
    def bytes_below(keys: Keys) -> int:
        return sum(size for path, size in sizes.items() if path[: len(keys)] == keys)

    def names(flow: Flow) -> tuple[str, ...]:
        return tuple(join(leaf.path) for leaf in flow)

    for name, stage in pipeline.owners.items():
        keys = (*at, *pipeline.keys_of(name))
        own = bytes_below(keys) - sum(bytes_below(keys + inner) for inner in stage.inners())
        yield Row(name, depth, _settings(stage), names(stage.acts_on(flow)), own)
        flows = stage.inner_flows(flow)
        for inner_keys, inner in stage.inners().items():
            labeled = len(flows) > 1
            if labeled:
                yield Row(join(inner_keys), depth + 1, "", names(flows[inner_keys]), 0)
            yield from _rows(
                inner, flows[inner_keys], sizes, keys + inner_keys, depth + 1 + labeled
            )


def _settings(stage: Stage) -> str:
    settings = []
    for field in arguments_of(stage.value) if stage.value else ():
        value = getattr(stage.value, field.name)
        plain = isinstance(value, int | float | np.dtype) or field.metadata.get("live")
        if plain and (isinstance(value, float) or not is_default(field, value)):
            settings.append(f"{field.name}={shown(value)}")
    return ", ".join(settings)
