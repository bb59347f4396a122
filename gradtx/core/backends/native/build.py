"""Compiling C++ with the system's compiler, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import jax

from gradtx.core.backends.native.availability import Unavailable

CACHE = "GRADTX_CACHE_DIR"

_HERE = Path(__file__).parent
# These come after the user's flags, and undo -ffast-math, which would remove the checks for NaN.
# With no fused multiply-adds, a vectorized loop and its scalar remainder round alike.
_FLAGS = (
    *("-fno-fast-math", "-fno-unsafe-math-optimizations", "-fno-finite-math-only"),
    *("-std=c++17", "-O3", "-march=native", "-fopenmp-simd", "-ffp-contract=off", "-fwrapv"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fno-threadsafe-statics"),
    *("-fvisibility=hidden", "-fPIC"),
)

_registered: set[str] = set()
_failed: dict[str, str] = {}  # Each failed build's message by key, so that it is not retried.


def kernel_target(source: str) -> str:
    """Builds and loads a generated kernel, and returns its ``jax.ffi`` target name."""
    return _kernel_target(source, *_settings())


def lookup_target() -> str:
    return _lookup_target(*_settings())


def check_toolchain() -> None:
    """Raises ``Unavailable`` unless the runtime that all kernels share can be built and loaded."""
    _runtime(*_settings())


def _settings() -> tuple[str, Path]:
    try:
        cache = Path(os.environ.get(CACHE) or _user_cache()).expanduser()
    except RuntimeError as error:  # A container's user may have no home.
        raise _unusable_cache(error) from None
    return os.environ.get("CXX") or "c++", cache.absolute()


def _user_cache() -> str:
    import platformdirs  # Imported here, since a machine with an accelerator never needs it.

    return platformdirs.user_cache_dir("gradtx")


def _unusable_cache(error: Exception) -> Unavailable:
    advice = f"Set {CACHE} to a folder of your own"
    return Unavailable(f"the kernel cache cannot be used ({error}). {advice}")


@functools.cache
def _kernel_target(source: str, compiler: str, cache: Path) -> str:
    runtime, _ = _runtime(compiler, cache)
    library, key = _load(source, compiler, cache)
    address = ctypes.cast(runtime.run_kernel, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "runtime").value = address
    return _register(f"gradtx_kernel_{key}", library, "handler")


@functools.cache
def _lookup_target(compiler: str, cache: Path) -> str:
    library, key = _runtime(compiler, cache)
    return _register(f"gradtx_lookup_{key}", library, "lookup")


@functools.cache
def _runtime(compiler: str, cache: Path) -> tuple[ctypes.CDLL, str]:
    return _load((_HERE / "runtime.cc").read_text(), compiler, cache)


def _register(target: str, library: ctypes.CDLL, symbol: str) -> str:
    # XLA refuses a second function under one name, and two caches may hold the same build.
    if target not in _registered:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[symbol]), platform="cpu")
        _registered.add(target)
    return target


def _load(source: str, compiler: str, cache: Path) -> tuple[ctypes.CDLL, str]:
    """Returns the loaded library for this source and its cache key, building it if needed.

    A file's name includes its checksum, so a damaged file is never loaded.
    """
    key = _digest(f"{_toolchain(compiler)}\n{source}".encode())
    if key in _failed:
        raise Unavailable(_failed[key])
    try:
        _make_private(cache)
        intact = (x for x in cache.glob(f"{key}-*.so") if x.stem == f"{key}-{_checksum(x)}")
        return ctypes.CDLL(str(next(intact, None) or _build(source, compiler, cache, key))), key
    except OSError as error:
        raise _unusable_cache(error) from None
    except Unavailable as error:
        _failed[key] = str(error)
        raise


def _make_private(cache: Path) -> None:
    """Creates the cache, and checks who can write to it, since its contents get executed."""
    cache.mkdir(0o700, parents=True, exist_ok=True)
    status = cache.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o002:
        raise PermissionError(f"other users can write to {cache}")


def _build(source: str, compiler: str, cache: Path, key: str) -> Path:
    # Build in a temporary folder and then rename, so that no other process sees half a file.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        text, library = Path(folder, f"{key}.cc"), Path(folder, f"{key}.so")
        text.write_text(source)
        includes = f"-I{_HERE}", f"-I{jax.ffi.include_dir()}"
        _run(compiler, *_FLAGS, *includes, "-shared", str(text), "-o", str(library), "-lm")
        if not library.exists():
            raise Unavailable(f"the compiler {compiler!r} built nothing. Name another in CXX")
        text.replace(cache / text.name)
        return library.replace(cache / f"{key}-{_checksum(library)}.so")


@functools.cache
def _toolchain(compiler: str) -> str:
    """Describes all that a build depends on besides its source.

    The compiler's predefined macros identify its version and the processor.
    """
    macros = _run(compiler, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull)
    headers = _HERE / "kernel.h", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    libc = ""
    with contextlib.suppress(ValueError, OSError):  # Only glibc has this name.
        libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    parts = compiler, *_FLAGS, *sorted(macros.splitlines()), libc, metadata.version("jaxlib")
    return "\n".join([*parts, *map(_checksum, headers)])


def _run(compiler: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [*shlex.split(compiler), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except (OSError, ValueError):
        raise Unavailable(
            f"there is no C++ compiler {compiler!r}. Install g++ or clang++, or name one in CXX"
        ) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise Unavailable(f"the compiler {compiler!r} failed ({cause}). Name another in CXX")
    return done.stdout


def _checksum(file: Path) -> str:
    return _digest(file.read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
