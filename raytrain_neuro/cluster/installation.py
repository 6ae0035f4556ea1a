"""What must be the same on every node."""

import functools
import hashlib
import importlib.metadata
from pathlib import Path

# Ray compares its own version, and Python's.
PACKAGES = ("torch", "torchmetrics", "numpy", "pyarrow", "pydantic", "safetensors")


@functools.cache
def installed() -> dict[str, str]:
    """Our own source is hashed, since a job may bring a copy, and checkouts share a version number."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    found = {"raytrain-neuro": f"source {hashlib.sha256(source).hexdigest()[:8]}"}
    for name in PACKAGES:
        try:
            found[name] = ".".join(importlib.metadata.version(name).split(".")[:2])
        except importlib.metadata.PackageNotFoundError:
            found[name] = "missing"
    return found


def mismatch(node: str, theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    found = [f"{name} is {theirs[name]} there and {ours[name]} here" for name in theirs if theirs[name] != ours[name]]
    return f"Node {node} has other packages: {'; '.join(found)}. Install the same on every node." if found else None
