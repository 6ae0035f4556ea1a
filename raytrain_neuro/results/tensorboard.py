"""A trial's settings and history as the records of a TensorBoard event file.

They are encoded here because a SummaryWriter would cost each trial a thread, and couldn't use our storage.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import hparams


def settings_events(params: Mapping[str, Any], objective: str, time: float) -> bytes:
    """For the HParams tab, which finds the objective's curve in the same file."""
    values = {key: value if isinstance(value, int | float | str) else str(value) for key, value in params.items()}
    return b"".join(_record(Event(wall_time=time, summary=summary)) for summary in hparams(values, {objective: 0}))


def scalar_events(rows: Iterable[Mapping[str, float]]) -> bytes:
    records = []
    for row in rows:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if "/" in name]
        records.append(_record(Event(wall_time=row["time"], step=int(row["step"]), summary=Summary(value=values))))
    return b"".join(records)


def _record(event: Any) -> bytes:
    payload = event.SerializeToString()
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(payload)), payload)
    )
