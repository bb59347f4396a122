"""Compiling C++ with the system's compiler, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Hashable
from importlib import metadata
from pathlib import Path

import jax

from gradtx.backends.native.compiler import DISK_FULL, run
from gradtx.backends.native.retries import BuildFailed, Retries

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
_retries = Retries()


def kernel_target(source: str) -> str:
    """Builds and loads a generated kernel, and returns its ``jax.ffi`` target name."""
    with attempt(source):
        return _kernel_target(source, *_settings())


def fixed_target(file: str, symbol: str) -> str:
    """Builds and loads one of the C++ files here, and returns a function's target name."""
    with attempt(file):
        return _fixed_target(file, symbol, *_settings())


def begin_step(*, required: bool) -> None:
    """Raises ``Unavailable`` unless the runtime that all kernels share can be built and loaded.

    A step that requires kernels tries every failed build again.
    """
    _retries.begin_step()
    if required:
        _retries.forget()
    with attempt("runtime.cc"):
        _library("runtime.cc", *_settings())


def attempt(what: Hashable) -> contextlib.AbstractContextManager[None]:
    """Guards a block that builds ``what``, so that it is seldom run again if it keeps failing."""
    return _retries.attempt((what, os.environ.get("CXX"), os.environ.get(CACHE)))


def _settings() -> tuple[str, Path]:
    try:
        cache = Path(os.environ.get(CACHE) or _user_cache()).expanduser()
    except RuntimeError as error:  # A container's user may have no home.
        raise _unusable_cache(error) from None
    return os.environ.get("CXX") or "c++", cache.absolute()


def _user_cache() -> str:
    import platformdirs  # Imported here, since a machine with an accelerator never needs it.

    return platformdirs.user_cache_dir("gradtx")


def _unusable_cache(error: Exception) -> BuildFailed:
    advice = f"Set {CACHE} to a folder of your own"
    return BuildFailed(f"the kernel cache cannot be used ({error}). {advice}")


@functools.cache
def _kernel_target(source: str, compiler: str, cache: Path) -> str:
    runtime, _ = _library("runtime.cc", compiler, cache)
    library, key = _load(source, compiler, cache)
    address = ctypes.cast(runtime.run_kernel, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "runtime").value = address
    return _register(f"gradtx_kernel_{key}", library, "handler")


@functools.cache
def _fixed_target(file: str, symbol: str, compiler: str, cache: Path) -> str:
    library, key = _library(file, compiler, cache)
    return _register(f"gradtx_{symbol}_{key}", library, symbol)


@functools.cache
def _library(file: str, compiler: str, cache: Path) -> tuple[ctypes.CDLL, str]:
    return _load((_HERE / file).read_text(), compiler, cache)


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
    try:
        key = _digest(f"{_toolchain(compiler)}\n{source}".encode())
        _make_private(cache)
        intact = (x for x in cache.glob(f"{key}-*.so") if x.stem == f"{key}-{_checksum(x)}")
        return ctypes.CDLL(str(next(intact, None) or _build(source, compiler, cache, key))), key
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise _unusable_cache(error) from None
        raise BuildFailed(
            f"the disk of the kernel cache {cache} is full ({error.strerror}). Free some space, "
            f"or set {CACHE} to a folder on another disk"
        ) from None


def _make_private(cache: Path) -> None:
    """Creates the cache, and checks who can write to it, since its contents get executed."""
    cache.mkdir(0o700, parents=True, exist_ok=True)
    status = cache.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o002:
        raise PermissionError(f"other users can write to {cache}")


def _build(source: str, compiler: str, cache: Path, key: str) -> Path:
    # Build in a temporary folder and then rename, so that no other process sees half a file.
    with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as folder:
        text, library = Path(folder, f"{key}.cc"), Path(folder, f"{key}.so")
        text.write_text(source)
        includes = f"-I{_HERE}", f"-I{jax.ffi.include_dir()}"
        files = "-shared", str(text), "-o", str(library), "-lm"
        run(compiler, *_FLAGS, *includes, *files, scratch=Path(folder))
        if not library.exists():
            raise BuildFailed(f"the compiler {compiler!r} built nothing. Name another in CXX")
        text.replace(cache / text.name)
        return library.replace(cache / f"{key}-{_checksum(library)}.so")


@functools.cache
def _toolchain(compiler: str) -> str:
    """Describes all that a build depends on besides its source.

    The compiler's predefined macros identify its version and the processor.
    """
    macros = run(compiler, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull)
    headers = *sorted(_HERE.glob("*.h")), Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    libc = ""
    with contextlib.suppress(ValueError, OSError):  # Only glibc has this name.
        libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    parts = compiler, *_FLAGS, *sorted(macros.splitlines()), libc, metadata.version("jaxlib")
    return "\n".join([*parts, *map(_checksum, headers)])


def _checksum(file: Path) -> str:
    return _digest(file.read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
