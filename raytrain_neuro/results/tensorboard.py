"""A trial's history as TensorBoard scalars."""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c


def write_scalars(folder: Path, rows: Iterable[Mapping[str, float]], *, replace: bool = False) -> None:
    # Appended directly: a SummaryWriter would cost each trial a thread, and a wait when it closes.
    with (folder / "events.out.tfevents.history").open("wb" if replace else "ab") as file:
        for row in rows:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if "/" in name]
            event = Event(wall_time=row["time"], step=int(row["step"]), summary=Summary(value=values))
            payload = event.SerializeToString()
            for part in (struct.pack("<Q", len(payload)), payload):
                file.write(part + struct.pack("<I", masked_crc32c(part)))
