"""Whether native kernels can run here at all."""

import os
import sys

import jax

from gradtx.base import meshes
from gradtx.base.aliases import PyTree

SWITCH = "GRADTX_FUSED"


class Unavailable(Exception):
    """Something prevents a native kernel. The message is a clause that can follow a colon."""


def check_environment(arrays: PyTree, *, required: bool) -> None:
    """Raises ``Unavailable`` unless kernels are allowed, on this system, for these arrays."""
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch in ("0", "false", "no", "off"):
        raise Unavailable(f"{SWITCH}={switch} turns native kernels off")
    if switch not in ("", "1", "true", "yes", "on"):
        raise ValueError(f"{SWITCH} must be 0 to turn native kernels off, or 1, got {switch!r}.")
    if sys.platform != "linux":
        raise Unavailable(f"native kernels are built only on Linux, and this is {sys.platform}")
    # On a machine with an accelerator, fused=True still serves arrays that are placed on the CPU.
    if not required and (device := jax.default_backend()) != "cpu":
        raise Unavailable(f"native kernels are for the CPU, and JAX's default device is a {device}")
    if meshes.is_partitioned(arrays):
        raise Unavailable("the arrays are on a mesh, where kernels run only in pmap and shard_map")
