"""Compiles for an H100 on a machine with no GPU. Nothing runs, so it gives no times.

It needs JAX's CUDA plugin and NVIDIA's compiler, which ``.ci/h100`` installs.
"""

import functools
import importlib.metadata
import math
import re

import jax
from jax.experimental import topologies

# From NVIDIA's data sheet for the SXM card.
_DEVICE = """
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    registers_per_core_limit: 65536 registers_per_block_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472 l2_cache_size: 52428800
    device_memory_size: 84825604096 memory_bandwidth: 3352320000000
    cuda_compute_capability { major: 9 }
"""
_TARGET = f"""
    gpu_device_info {{ {_DEVICE} }} device_description_str: "NVIDIA H100 80GB HBM3"
    platform_name: "CUDA" runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 20 }}
"""


def is_available():
    names = {x.name.replace("_", "-") for x in importlib.metadata.distributions()}
    return {"jax-cuda13-plugin", "nvidia-cuda-nvcc"} <= names


@functools.cache
def devices(hosts=1, per_host=1):
    shape = f"1x{hosts}x{per_host}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET, topology=shape
    ).devices


def compiled(step, *arguments, donate=(0,)):
    """The arguments are shapes. Unless they have shardings, they go on one device."""
    one = jax.NamedSharding(jax.sharding.Mesh(devices(), "one"), jax.P())
    return compile_lowered(jax.jit(step, donate_argnums=donate, in_shardings=one).lower(*arguments))


def compile_lowered(lowered):
    toolkit = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    # Autotuning and CUB's sort would both ask a device.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
    return lowered.compile({**options, "xla_gpu_cuda_data_dir": str(toolkit)})


def launches(program):
    """The kernels, loops and branches of the entry computation. Their bodies are not counted."""
    entry = program.as_text().partition("\nENTRY")[2]
    return len(re.findall(r" (?:fusion|custom-call|sort|copy|while|conditional)\(", entry))


def largest_copy(program, *, in_loops_too=True):
    """The most elements that any copy has."""
    text = program.as_text() if in_loops_too else program.as_text().partition("\nENTRY")[2]
    shapes = re.findall(r"= \w+\[([\d,]*)\]\S* copy\(", text)
    return max((math.prod(map(int, filter(None, x.split(",")))) for x in shapes), default=0)
