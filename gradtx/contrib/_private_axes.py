"""Telling what each axis of devices splits in a private step: the examples, or the model."""

from collections.abc import Hashable
from typing import NamedTuple

import jax

from gradtx.base import meshes
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Path, quote
from gradtx.engine.flow import Flow


class Division(NamedTuple):
    """How the devices divide a private step.

    Attributes:
        examples: The axes that split the batch.
        leaves: For each leaf, the axes that split it.
        models: The axes along which each device trains a model of its own.
    """

    examples: MeshAxes
    leaves: dict[Path, MeshAxes]
    models: MeshAxes


def division_of(flow: Flow, named: MeshAxes | None, stage: str) -> Division:
    """Reads the division from ``axis_name`` and the arrays' types, or raises if it is not clear."""
    mesh, examples, models = jax.sharding.get_abstract_mesh(), list(named or ()), []
    for axis in (x for x in mesh.manual_axes if mesh.shape[x] > 1 and x not in examples):
        varying = [leaf for leaf in flow if axis in meshes.varying_axes(leaf.update)]
        if named is None and (not meshes.tracks_variance(axis) or (varying and not flow.params)):
            raise ValueError(
                f"{stage} cannot tell what the devices along {axis!r} split.\n"
                "  If each holds the whole model and a part of the batch, give the optimizer that "
                "axis as axis_name. If each trains a model of its own, pass axis_name=(). To split "
                "the model, use shard_map with check_vma=True, and pass params to update."
            )
        if not meshes.tracks_variance(axis):
            models.append(axis)
        elif any(axis not in flow.split_of(x) for x in varying) or (named is None and not varying):
            examples.append(axis)
    for axis in filter(meshes.tracks_variance, examples):
        for leaf in flow:
            is_split = axis not in (named or ()) and axis in flow.split_of(leaf)
            if is_split or axis not in meshes.varying_axes(leaf.update):
                raise _summed_error(stage, leaf.path, axis)
    leaves = {x.path: tuple(a for a in flow.split_of(x) if a not in examples) for x in flow}
    return Division(tuple(examples), leaves, tuple(models))


def _summed_error(stage: str, path: Path, axis: Hashable) -> ValueError:
    return ValueError(
        f"{stage} needs each example's own gradient, but shard_map has already added up those of "
        f"{quote(path)} across {axis!r}.\n"
        f"  Differentiate at jax.lax.pcast(params, {axis!r}, to='varying'), with the parameters "
        "whole on each device. If that axis does not split the batch, give the optimizer the axes "
        "that do as axis_name, or axis_name=()."
    )
