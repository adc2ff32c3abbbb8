"""Turns Arrow columns into rows, a whole column at a time."""

import binascii
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recipes.dlrm.criteo.source import DENSE, FIELDS, MISSING, ROW

HASH_DIGITS = 8
_NOT_A_LABEL = "is not a label. It must be 0 or 1"
_NOT_A_COUNT = "is not a count. It must be empty or a whole number that fits 32 bits, not scaled"
_NOT_A_HASH = "is not a 32-bit hash. It must be empty or up to 8 hexadecimal digits"
_ROUNDED = "was rounded when it was stored as float32. Write the hashes as strings or integers"
_EXACT_IN_FLOAT32 = 2**24


class BadValue(Exception):
    """The reader that catches this knows where in the file `row` is."""

    def __init__(self, row: int, field: str, value: object, problem: str) -> None:
        shown = "a missing value" if value is None else repr(value)
        super().__init__(f"field {field}: {shown[:40]} {problem}.")
        self.row = row


def to_rows(columns: list[pa.ChunkedArray]) -> NDArray[np.void]:
    """`columns` are in the order of FIELDS. Raises for the earliest row with a bad value."""
    rows = np.empty(len(columns[0]), ROW)
    # Filled by field and transposed once, which is faster than forty strided writes.
    by_field = np.empty((len(FIELDS), len(rows)), np.uint32)
    faults = []
    for place, (field, chunks) in enumerate(zip(FIELDS, columns, strict=True)):
        column = _plain(chunks.combine_chunks())
        if field == "label":
            (values, good), problem = _labels(column), _NOT_A_LABEL
        elif field in DENSE:
            (values, good), problem = _whole_numbers(column, 2**31), _NOT_A_COUNT
        else:
            (values, good), problem = _hashes(column), _NOT_A_HASH
            if chunks.type == pa.float32() and good.all():
                good, problem = np.abs(values) < _EXACT_IN_FLOAT32, _ROUNDED
        if not good.all():
            row = int(good.argmin())
            faults.append(BadValue(row, field, column[row].as_py(), problem))
        by_field[place] = values
    if faults:
        raise min(faults, key=lambda fault: fault.row)
    rows["label"] = by_field[0]
    rows["dense"] = by_field[1 : 1 + len(DENSE)].view(np.int32).T
    rows["sparse"] = by_field[1 + len(DENSE) :].T
    return rows


# Values, and which of them are valid.
Checked = tuple[NDArray[Any], NDArray[np.bool_]]


def _plain(column: pa.Array) -> pa.Array:
    """Cast a column to float64, which holds any 32-bit integer, or else to strings."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    if any(is_kind(column.type) for is_kind in kinds):
        return column.cast(pa.float64(), safe=False)
    return column.cast(pa.string())


def _tidy(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)


def _floats(column: pa.Array) -> NDArray[np.float64]:
    """Parse floats, with NaN for a missing value and infinity for one that is no number."""
    try:
        numbers = column.cast(pa.float64())
    except pa.ArrowInvalid:
        # 260,0 has a decimal comma. 1,000 could mean either of two numbers, so it is refused.
        text = pc.replace_substring_regex(_tidy(column), ",00?$", "")
        is_number = pc.match_substring_regex(text, r"^[-+]?\d+(\.\d*)?([eE][-+]?\d+)?$")
        numbers = pc.if_else(is_number, text, "inf").cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False)


def _labels(column: pa.Array) -> Checked:
    if pa.types.is_string(column.type):
        column = pc.ascii_lower(column)
        column = pc.replace_substring(pc.replace_substring(column, "true", "1"), "false", "0")
    numbers = _floats(column)
    return numbers == 1, (numbers == 0) | (numbers == 1)


def _whole_numbers(column: pa.Array, limit: int) -> Checked:
    numbers = _floats(column)
    numbers = np.where(np.isnan(numbers), 0, numbers)
    good = (numbers >= -(2**31)) & (numbers < limit) & (numbers == np.floor(numbers))
    return np.where(good, numbers, 0).astype(np.int64), good


def _hashes(column: pa.Array) -> Checked:
    if not pa.types.is_string(column.type):
        # Parquet may hold them as numbers, signed or not.
        return _whole_numbers(column, 2**32)
    try:
        return _decode_hex(column), np.ones(len(column), bool)
    except ValueError:
        text = pc.replace_substring_regex(_tidy(column), "^0[xX](.)", r"\1").fill_null("")
        good = pc.match_substring_regex(text, f"^[0-9a-fA-F]{{0,{HASH_DIGITS}}}$")
        text = pc.ascii_lpad(pc.if_else(good, text, ""), HASH_DIGITS, "0")
        return _decode_hex(text), good.to_numpy(zero_copy_only=False)


def _decode_hex(text: pa.Array) -> NDArray[np.uint32]:
    """Decode strings of 8 digits or none. Arrow keeps them end to end, so one call does all."""
    _, offset_buffer, characters = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, text.offset * 4)
    lengths = np.diff(offsets)
    present = lengths == HASH_DIGITS
    if (lengths[~present] != 0).any():
        raise ValueError("not every hash has 8 digits")
    hashes = np.zeros(len(text), np.uint32)
    if present.any():
        digits = memoryview(characters)[offsets[0] : offsets[-1]]
        hashes[present] = np.frombuffer(binascii.unhexlify(digits), ">u4")
    if text.null_count:
        # Arrow leaves open what lies under a null.
        hashes[text.is_null().to_numpy(zero_copy_only=False)] = 0
    return hashes
