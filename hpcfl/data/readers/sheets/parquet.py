"""Parquet, read a batch at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from hpcfl.data.readers.sheets.sheet import Block, Sheet
from hpcfl.data.readers.tree import File, guard, require_room
from hpcfl.data.reading import Reading

_BLOCK_CELLS, _BLOCK_BYTES = 1 << 19, 1 << 25


@contextmanager
def open_parquet(file: File, reading: Reading, labels: Collection[str]) -> Iterator[Sheet]:
    with guard(file, pa.ArrowException), file.open() as stream:
        packed = stream.seek(0, 2)
        content = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 18)
        facts = content.metadata
        unpacked = sum(facts.row_group(k).total_byte_size for k in range(facts.num_row_groups))
        require_room(file, packed, max(unpacked, facts.num_rows * facts.num_columns))
        # pandas saves row numbers under such a name.
        names = ["" if n.startswith("__index_level_") else n for n in content.schema_arrow.names]
        by_bytes = _BLOCK_BYTES * facts.num_rows // max(1, unpacked)
        rows = 1 + min(_BLOCK_CELLS // max(1, len(names)), by_bytes)

        def blocks() -> Iterator[Block]:
            done = 0
            for batch in content.iter_batches(rows, use_threads=False):
                if len(batch):
                    yield Block(done + 1 + np.arange(len(batch)), batch.columns)
                done += len(batch)

        yield Sheet(file, [name.strip() for name in names], blocks, unit="row", form="Parquet")
