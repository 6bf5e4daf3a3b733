"""A table's column of labels: class numbers, class names or measurements."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.data.formats.table_layout import parse_number, plain_name
from minidl.data.parts import MAX_LABEL

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
WORDS_TOO = {"na", "Na", "nan", "Nan"}  # which among names are names


class LabelColumn:
    """Collects the cells, and keeps each distinct text only once."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._first_lines: list[int] = []
        self._blocks: list[NDArray[Any]] = []

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        """Some more cells, with the numbers of their lines."""
        for line, cell in zip(lines, cells, strict=False):
            if cell not in self._codes:
                self._codes[cell] = len(self._codes)
                self._first_lines.append(line)
        self._blocks.append(np.array([self._codes[cell] for cell in cells], np.int32))

    def labels(self) -> Any:
        """Integers, floats or text, or None if no cell holds a label."""
        texts = list(self._codes)
        if all(text.lower() in MISSING for text in texts):
            return None
        codes = np.concatenate(self._blocks)
        counts = np.bincount(codes).tolist()
        values = [None if text.lower() in MISSING else parse_number(text) for text in texts]
        numbers = [(x, count) for x, count in zip(values, counts, strict=True) if x is not None]
        are_numbers = 2 * sum(count for _, count in numbers) > len(codes)
        are_measured = are_numbers and 2 * sum(n for x, n in numbers if x % 1) > len(codes)
        spellings = Counter(plain_name(text) for text in texts if len(text) > 1)

        for text, value, count, line in zip(texts, values, counts, self._first_lines, strict=True):
            if text.lower() in MISSING and (are_numbers or text not in WORDS_TOO):
                raise ValueError(f"line {line} has no label")
            if value is None:  # a one-off among numbers, or "Cat" beside "cat", is a slip
                is_slip = count == 1 and (are_numbers or spellings[plain_name(text)] > 1)
                is_wrong = is_slip or are_measured or len(text) > 200
                fault = "does not fit the other labels" if is_wrong else None
            elif are_measured:
                fault = None if np.isfinite(value) else "is not finite"
            else:
                is_class = value.is_integer() and 0 <= value <= MAX_LABEL
                fault = None if is_class else f"is not a whole number from 0 to {MAX_LABEL:,}"
            if fault:
                raise ValueError(f"line {line}: the label {text[:40]!r} {fault}")
        if None in values:
            return np.array(texts)[codes]
        return np.array(values, np.float32 if are_measured else np.int64)[codes]
