"""How spike sources are named: as sessions, and in the errors that reading them raises."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.messages import InputError

# Folder names that every session of a lab may share: a sorter's, a probe's, a number or a date.
COMMON_FOLDER = re.compile(
    r"((py|ibl)?(kilosort|ks|phy|sorter|sorting|sorted|spikes?|alf|out(put)?|results?|imec|probe[a-f]?)|[\d#._ -])+",
    re.IGNORECASE,
)


class NotSpikesError(InputError):
    """A file that is sound, but holds something else."""


@dataclass(frozen=True)
class SpikeSource(Source):
    """A session of spikes.

    Attributes:
        folder: Set if the session is a folder of files.
        extra_files: Read too, but no part of the recording's identity. `tables` are those of its trials and signals.
        sure: False where only their shape suggests that the values are spikes.
        config: Set by the search for sessions.
    """

    folder: Path | None = None
    extra_files: tuple[Path, ...] = ()
    tables: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    sure: bool = True
    config: SpikeDataConfig | None = None

    def __str__(self) -> str:
        return str(self.folder or super().__str__())

    def extra_digest(self) -> str:
        """Of a large file, only the trials and signals that the settings name are hashed."""
        from raytrain_neuro.data.spikes.loading import named_content

        parts = [Source.file_digest(self, path) for path in (*self.extra_files, *self.tables)]
        if self.config and self.options["format"] in ("nwb", "brainsets", "alf"):
            parts += [hashlib.sha256(part).digest() for part in named_content(self, self.config)]
        return hashlib.sha256(b"".join(parts)).hexdigest() if parts else ""


def folder_id(folder: Path) -> str:
    """The folder's name, led by its parents' where it says little: mouse/2024-05-01/001/alf is mouse_2024-05-01_001."""
    names: list[str] = []
    for name in reversed(folder.parts[1:][-6:]):
        names.insert(0, name)
        if not COMMON_FOLDER.fullmatch(name[:40]):
            break
    return "_".join(name for name in names if name != "alf") or "session"
