"""Running the system's C++ compiler, which may be missing, fail or hang."""

import contextlib
import errno
import os
import shlex
import signal
import subprocess
from pathlib import Path

from gradtx.backends.native.retries import BuildFailed

DISK_FULL = errno.ENOSPC, errno.EDQUOT

_TIME_LIMIT = 45  # Seconds. A build takes one or two.
_hung: set[str] = set()


def run(compiler: str, *arguments: str, scratch: Path | None = None) -> str:
    """Returns what the compiler prints. It keeps its temporary files in the folder ``scratch``.

    Raises:
        OSError: If the disk of ``scratch`` is full.
        BuildFailed: For any other failure. A compiler that has hung is never started again.
    """
    if compiler not in _hung:
        try:
            return _output(compiler, _start(compiler, arguments, scratch))
        except subprocess.TimeoutExpired:
            _hung.add(compiler)
    raise BuildFailed(
        f"the compiler {compiler!r} did not finish in {_TIME_LIMIT} seconds. Name another in CXX, "
        "or restart Python to try it again"
    )


def _start(
    compiler: str, arguments: tuple[str, ...], scratch: Path | None
) -> subprocess.Popen[str]:
    # In the C locale, the compiler words a full disk as Python does.
    variables = {"LC_ALL": "C", **({"TMPDIR": str(scratch)} if scratch else {})}
    try:
        return subprocess.Popen(
            [*shlex.split(compiler), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | variables,
            text=True,
            errors="replace",
            start_new_session=True,  # So that its children can be ended with it.
        )
    except (OSError, ValueError):
        raise BuildFailed(
            f"there is no C++ compiler {compiler!r}. Install g++ or clang++, or name one in CXX"
        ) from None


def _output(compiler: str, process: subprocess.Popen[str]) -> str:
    with process:
        try:
            output, errors = process.communicate(timeout=_TIME_LIMIT)
        except BaseException:  # Also Ctrl-C, which does not reach another session.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if not process.returncode:
        return output
    for code in DISK_FULL:
        if os.strerror(code) in errors:
            raise OSError(code, os.strerror(code))
    lines = errors.strip().splitlines() or [f"exit status {process.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[0])
    raise BuildFailed(f"the compiler {compiler!r} failed ({cause}). Name another in CXX")
