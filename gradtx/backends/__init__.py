"""The back ends, which implement ``engine/backend.py``: XLA, and native kernels for the CPU."""
