"""Which of a file's columns are features, which are labels, and which match a model's names."""

import difflib
import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpupca.errors import Hint, Message
from gpupca.io.errors import ReadError, listed
from gpupca.io.matrices import Matrix, Positions
from gpupca.io.table import Labels, ReadOptions, Table, clean_name

_MAX_COMPARED = 20_000  # names, in the search for a similar one
_COLUMNS = Hint("columns")
_DROP = Hint("drop")


@dataclass(frozen=True)
class Selection:
    table: Table
    features: Positions | None  # None for every column, in order
    labels: Sequence[int]

    @property
    def width(self) -> int:
        return self.table.width if self.features is None else len(self.features)

    @cached_property
    def names(self) -> list[str] | None:
        names = self.table.names
        return None if names is None else [names[at] for at in self.table.or_all(self.features).tolist()]

    def matrix(self, names: Sequence[str] | None = None) -> Matrix:
        """The features, or those of these names."""
        return self.table.stamp.matrix(self.table.matrix(self.features if names is None else self.matched(names)))

    def label_chunks(self, most: int | None = None) -> Iterator[Labels]:
        """Of the first `most` labels, or of all; and no chunk if there is no label."""
        return self.table.stamp.each(self.table.labels(self.labels[:most]) if self.labels else ())

    def matched(self, wanted: Sequence[str]) -> Positions | None:
        """Where the features of those names are. A file with no names gives its columns as they stand."""
        table = self.table
        if table.names is None:
            if self.width != len(wanted):
                raise ReadError(
                    f"{table.path} has {self.width:,} unnamed columns of numbers, but {len(wanted):,} features are ",
                    Message("needed. Choose them with ", _COLUMNS, " or ", _DROP),
                    Message(", or say ", Hint("header", True), " if it has names."),
                )
            return self.features
        if self.names == wanted or self.names == (wanted := [clean_name(name) for name in wanted]):
            return self.features
        places = {name: position for position, name in enumerate(table.names)}
        if missing := [name for name in wanted if name not in places]:
            raise ReadError(
                f"{table.path} has no column for the feature{'s' * (len(missing) > 1)} "
                f"{listed([repr(name) for name in missing])}. {nearest(missing[0], table.names)}"
            )
        uses = Counter(table.names) | Counter(wanted)  # the larger of each name's two counts
        if repeated := [name for name in wanted if uses[name] > 1]:
            raise ReadError(
                f"The columns of {table.path} cannot be matched by name, as {repeated[0]!r} is used twice. "
                "Give each column its own name."
            )
        return np.array([places[name] for name in wanted], np.intp)


def select(table: Table, options: ReadOptions) -> Selection:
    dropped = set(find(table, options.drop))
    named = set(find(table, options.labels))
    labels = {*table.text, *range(table.width, table.width + len(table.extras))}
    if options.columns is None and all(position >= table.width for position in labels | named | dropped):
        return Selection(table, None, sorted(labels - dropped))
    if options.columns is None:
        features = np.arange(table.width)
    else:
        features = np.array(find(table, options.columns), np.intp)
        if beside := features[features >= table.width].tolist():
            raise ReadError(f"{table.name(beside[0])!r} in {table.path} is a label, not a column of its matrix.")
        labels -= set(features.tolist())
    if left_out := labels | named | dropped:
        features = features[~np.isin(features, list(left_out))]
    if not len(features):
        raise ReadError(f"No column of numbers is left in {table.path}. Check ", _COLUMNS, " and ", _DROP, ".")
    return Selection(table, features, sorted((labels | named) - dropped))


def find(table: Table, wanted: Sequence[str | int]) -> list[int]:
    """The positions meant by a list of names, patterns, numbers and ranges, each once."""
    if not len(wanted):
        return []
    if all(isinstance(entry, bool) for entry in wanted):
        return _by_mask(table, wanted)
    places: dict[str, list[int]] = {}
    for position, name in [*enumerate(table.names or ()), *enumerate(table.extras, table.width)]:
        places.setdefault(name, []).append(position)
    found = (_by_text(table, places, clean_name(w)) if isinstance(w, str) else [_by_index(table, w)] for w in wanted)
    return list(dict.fromkeys(position for positions in found for position in positions))


def _by_mask(table: Table, mask: Sequence[object]) -> list[int]:
    """It has an entry for each of the file's columns, or for each that is a feature by default."""
    features = np.setdiff1d(np.arange(table.width), list(table.text)).tolist()
    if len(mask) not in (table.width, len(features)):
        raise ReadError(
            f"The mask has {len(mask):,} entries, but {table.path} has {table.width:,} columns, "
            f"{len(features):,} of them features. Give one True or False for each."
        )
    return list(itertools.compress(range(table.width) if len(mask) == table.width else features, mask))


def _by_index(table: Table, index: int) -> int:
    if isinstance(index, bool) or index % 1:
        raise ReadError(f"{index!r} is no column of {table.path}. Give names, indices or a whole mask.")
    if not -table.width <= index < table.width:
        raise ReadError(f"{table.path} has {table.width:,} columns, so none at index {index}.")
    return int(index) % table.width


def _by_text(table: Table, places: dict[str, list[int]], text: str) -> list[int]:
    if text in places:
        return places[text]
    if "," in text:
        return [position for part in text.split(",") for position in _by_text(table, places, part.strip())]
    if span := re.fullmatch(r"(\d+)-(\d+)|(.+):(.+)", text):
        first, last = (_by_text(table, places, end.strip())[0] for end in span.groups() if end)
        return list(range(min(first, last), max(first, last) + 1))
    if re.fullmatch(r"\d+\.?\d*", text):
        # Under a header of wavelengths or years, a number that means a position would pick the wrong column.
        numbered = {float(name): at for name, at in places.items() if re.fullmatch(r"\d+\.?\d*", name)}
        if float(text) in numbered:
            return numbered[float(text)]
        if not numbered and text.isdecimal() and 1 <= int(text) <= table.width:
            return [int(text) - 1]
    if matches := [position for name, at in places.items() if fnmatch.fnmatchcase(name, text) for position in at]:
        return matches
    advice = nearest(text, list(places)) if table.names else f"Its columns are numbered 1 to {table.width:,}."
    raise ReadError(f"{table.path} has no column {text!r}. {advice}")


def nearest(name: str, names: Sequence[str]) -> str:
    folded = {other.casefold(): other for other in names[:_MAX_COMPARED]}
    close = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f"The nearest name is {folded[close[0]]!r}." if close else f"Its columns are {listed(names)}."
