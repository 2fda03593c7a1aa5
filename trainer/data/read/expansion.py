"""Limits on how far a compressed container may expand, checked before its content is loaded."""

import os
from typing import Any

from trainer.errors import UserError

MIN_LIMIT_BYTES = 64 * 2**20  # any file may expand to this size
MAX_XLSX_RATIO = 200
MAX_PARQUET_RATIO = 1000
_BYTES_PER_VALUE = 2  # run-length encoding stores any number of equal values in a few bytes
_MAX_MEASURED_CHUNK_BYTES = 16 * 2**20  # compressed; larger column chunks are not worth reading twice
_DICTIONARY_BATCH_ROWS = 1 << 20
_DELTA_BATCH_ROWS = 16


def check_expanded_size(path: str, expanded_bytes: int, max_ratio: int) -> None:
    file_bytes = os.path.getsize(path)
    if expanded_bytes > max(MIN_LIMIT_BYTES, max_ratio * file_bytes):
        raise UserError(
            f"{path} has {file_bytes:,} bytes and expands to at least {expanded_bytes:,}, which exceeds both "
            f"{MIN_LIMIT_BYTES // 2**20} MiB and {max_ratio:,} times its size. Remove the oversized values, or save "
            "the records as JSON Lines."
        )


def check_parquet_expansion(path: str) -> None:
    """Checks the sizes in the footer, then those of strings that are stored once and referenced many times."""
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    expanded_bytes = 0
    string_chunks = []  # (row group index, column path, whether it is dictionary-encoded)
    for group_index in range(metadata.num_row_groups):
        row_group = metadata.row_group(group_index)
        for column_index in range(row_group.num_columns):
            chunk = row_group.column(column_index)
            value_bytes = max(_BYTES_PER_VALUE, metadata.schema.column(column_index).length or 0)
            expanded_bytes += max(chunk.total_uncompressed_size, value_bytes * chunk.num_values)
            if chunk.physical_type == "BYTE_ARRAY" and chunk.total_compressed_size <= _MAX_MEASURED_CHUNK_BYTES:
                if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                    string_chunks.append((group_index, chunk.path_in_schema, False))
                elif chunk.has_dictionary_page:
                    string_chunks.append((group_index, chunk.path_in_schema, True))
    check_expanded_size(path, expanded_bytes, MAX_PARQUET_RATIO)
    string_bytes = 0
    for group_index, column, is_dictionary in string_chunks:
        # Each batch copies the dictionary, so those are large. A delta encoding is decoded, so those are small.
        batch_rows = _DICTIONARY_BATCH_ROWS if is_dictionary else _DELTA_BATCH_ROWS
        with pq.ParquetFile(path, metadata=metadata, read_dictionary=[column] if is_dictionary else None) as file:
            for batch in file.iter_batches(batch_rows, [group_index], [column], use_threads=False):
                string_bytes += sum(map(_count_decoded_bytes, batch.columns))
                check_expanded_size(path, string_bytes, MAX_PARQUET_RATIO)


def _count_decoded_bytes(array: Any) -> int:
    """Returns the size that an Arrow array would have without dictionary encoding."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
    if isinstance(array, pa.StructArray):
        return sum(map(_count_decoded_bytes, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _count_decoded_bytes(array.values)
    return array.nbytes
