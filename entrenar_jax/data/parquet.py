"""Parquet files. Only the requested columns are read."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from entrenar_jax.data import limits
from entrenar_jax.data.table import Request, Table, locate
from entrenar_jax.errors import EntrenarError


def read_parquet(path: Path, request: Request) -> Table:
    """The requested columns. Of the others, those that are nested or binary come back empty."""
    try:
        return _read(path, request)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise EntrenarError(
            f"{path} cannot be read as Parquet ({reason}). Save it again."
        ) from None


def _read(path: Path, request: Request) -> Table:
    metadata = pq.read_metadata(path)
    limits.at_most(metadata.num_rows, limits.MAX_ROWS, "rows", path)
    limits.at_most(metadata.num_columns, limits.MAX_COLUMNS, "columns", path)
    schema = metadata.schema.to_arrow_schema()
    fields = {name: schema[at] for name, at in locate(schema.names, request, str(path)).items()}
    for name in request.names:
        if pa.types.is_nested(kind := _storage(fields[name].type)):
            raise EntrenarError(
                f"{path}, column {name!r} is nested ({str(kind)[:60]}), and a cell must be one "
                "value. Flatten it into columns, or save it as a .npy array."
            )
    stored = {
        name: field.name
        for name, field in fields.items()
        if name in request.names or _is_plain(_storage(field.type))
    }
    limits.at_most(metadata.num_rows * len(stored), limits.MAX_CELLS, "cells", path)
    wanted = set(stored.values())
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(group.num_columns))
    size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in wanted)
    limits.at_most(size, limits.MAX_TABLE_BYTES, "bytes once decompressed", path)

    # As dictionaries, so that a long text repeated in every row is measured before it is copied.
    with pq.ParquetFile(path, metadata=metadata, read_dictionary=list(wanted)) as file:
        read = file.read(list(wanted))
    size = sum(_text_bytes(chunk) for column in read.columns for chunk in column.chunks)
    limits.at_most(size, limits.MAX_TABLE_BYTES, "bytes of text", path)
    empty = pa.nulls(metadata.num_rows)
    return Table.of(str(path), {n: read[stored[n]] if n in stored else empty for n in fields})


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_plain(kind: Any) -> bool:
    return not (pa.types.is_nested(kind) or "binary" in str(kind))


def _text_bytes(chunk: Any) -> int:
    if not pa.types.is_dictionary(chunk.type):
        return 0
    counts = chunk.indices.drop_null().value_counts()
    text = chunk.dictionary.take(counts.field("values")).to_pylist()
    return sum(len(t) * n for t, n in zip(text, counts.field("counts").to_pylist(), strict=True))
