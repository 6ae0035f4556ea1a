"""What the figures of tasks and of searches share. This module alone can be imported without matplotlib."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def keep_font_cache_out_of_home() -> None:
    """Call this before matplotlib is imported, which torchmetrics does as it loads."""
    if os.environ.get("MPLCONFIGDIR") or "matplotlib" in sys.modules:
        return
    with suppress(OSError, RuntimeError):  # With no usable folder, matplotlib finds a temporary one itself.
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "matplotlib"
        homes = (settings, Path.home() / ".matplotlib")
        # The variable would also hide the user's own styles from their other figures.
        if any((home / name).exists() for home in homes for name in ("matplotlibrc", "stylelib")):
            return
        user = os.getuid() if hasattr(os, "getuid") else 0
        folder = Path(tempfile.gettempdir()) / f"raytrain-neuro-fonts-{user}"
        folder.mkdir(mode=0o700, exist_ok=True)
        os.environ["MPLCONFIGDIR"] = str(folder) if folder.lstat().st_uid == user else tempfile.mkdtemp()
