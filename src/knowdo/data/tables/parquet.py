"""Reading the rows of a Parquet file with pyarrow, a few at a time, as the values that JSON would give."""

import math
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any, BinaryIO

from knowdo.core import extras
from knowdo.core.errors import InputError, one_line

_BATCH_BYTES, _BATCH_ROWS = 4_000_000, 256
_MAX_ROW = 256_000_000


def is_parquet(file: BinaryIO) -> bool:
    """Whether the file starts as Parquet does. This rewinds it."""
    start = file.read(5)
    file.seek(0)
    return start.startswith(b"PAR1") and not start[4:].isalnum() and start[4:] not in (b",", b";", b" ")


def parquet_batches(file: BinaryIO, name: str, limit: int) -> Iterator[tuple[list[dict[str, Any]], int]]:
    """Each batch of rows, with its size in bytes. Together they may unpack to `limit` bytes.

    Parquet gives every row and every object the keys of all the others, so null values are left out.
    """
    extras.require("parquet", f"Reading the Parquet file {name}")
    import pyarrow
    from pyarrow import parquet

    unpacked = 0
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            if (row_size := group.total_byte_size // max(group.num_rows, 1) + 1) > _MAX_ROW:
                raise InputError(f"{name} has rows that are larger than the limit of {_MAX_ROW:,} bytes.")
            size = max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_size))
            for batch in table.iter_batches(size, [number], use_threads=False):
                if (unpacked := unpacked + batch.nbytes) > limit:
                    raise InputError(f"{name} unpacks to more than the limit of {limit:,} bytes. Split it.")
                yield [*map(_as_json, _in_microseconds(batch).to_pylist())], batch.nbytes
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{name} is a damaged Parquet file ({one_line(error, 80)}). Check that the file is complete."
        ) from None


def _in_microseconds(batch: Any) -> Any:
    """The batch without times in nanoseconds, which Python's own type cannot hold."""
    import pyarrow

    for at, column in enumerate(batch.schema):
        if pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns":
            coarser = batch.column(at).cast(pyarrow.timestamp("us", column.type.tz), safe=False)
            batch = batch.set_column(at, column.name, coarser)
    return batch


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        value = {str(key): inner for key, inner in value}
    if isinstance(value, dict):
        return {key: plain for key, inner in value.items() if (plain := _as_json(inner)) is not None}
    if isinstance(value, list):
        return [*map(_as_json, value)]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.hex()
    return value.isoformat() if isinstance(value, date | time) else str(value)
