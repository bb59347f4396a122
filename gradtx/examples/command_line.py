"""Argument types and dependency checks for the examples' command lines."""

import argparse
import importlib.util
from pathlib import Path


def require(*modules: str, extra: str = "examples") -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise SystemExit(
            f"This example needs {', '.join(missing)}. Install gradtx with its {extra} extra: "
            f"in a clone, pip install '.[{extra}]'."
        )


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def picture_path(text: str) -> Path:
    """Checks the path of a plot before training, so that a typo does not waste the run."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg, .pdf or .jpg")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    return path


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be in [0, 2**31), got {text}")
    return int(text)
