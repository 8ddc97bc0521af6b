"""What the page needs of every row, from one pass over the numbers and a few over the labels."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpupca._types import Array
from gpupca.io import Scan
from gpupca.io.table import IDENTIFIERS
from gpupca.model import Model
from gpupca.model.limits import ControlLimits, training_limits
from gpupca.options import Options
from gpupca.plot.cloud import Cloud
from gpupca.plot.colours import Colouring, Tally, colouring
from gpupca.plot.inputs import blocks, spooled
from gpupca.sources.base import ROWS, Source
from gpupca.transform.diagnostics import Monitor
from gpupca.transform.run import iter_transform

LEVEL = 0.99
COMPONENTS = 4  # that are drawn
_MOST_COLOURINGS, _MOST_TALLIES, _MOST_NAMED, _FARTHEST = 3, 12, 60, 10


class Overview(Monitor):
    """T², Q and the leading scores before whitening."""

    @staticmethod
    def widths(model: Model) -> tuple[int, int]:
        return model.n_features, 2 + min(model.n_components, COMPONENTS)

    def __call__(self, raw: Array) -> Array:
        (block, scores), xp = self.split(raw), self.backend.xp
        statistics = xp.stack([self.t2(scores), self.q(block, scores)], axis=1)
        return xp.concatenate([statistics, scores[:, :COMPONENTS]], axis=1)


@dataclass(frozen=True)
class Rows:
    model: Model
    results: Source  # of Overview
    limits: ControlLimits
    farthest: dict[int, Array]  # T² and Q of the rows that go farthest past a limit, by row
    colourings: list[Colouring]
    codes: Source | None  # a column for each colouring
    name_label: str | None  # the label that tells rows apart
    names: dict[int, object]  # of the farthest rows, or of all if they are few

    def cloud(self, components: range, colour: int = 0) -> Cloud:
        n = self.results.shape[0]
        names = [self.names.get(row, row + 1) for row in range(n)] if n <= _MOST_NAMED else None
        cloud = Cloud(self.model, self.results, {index: 2 + index for index in components}, names=names)
        if not self.colourings:
            return cloud
        return replace(cloud, colouring=self.colourings[colour], codes=partial(self._codes, colour))

    def _codes(self, colour: int, span: slice) -> Array:
        assert self.codes is not None
        return self.codes.block(ROWS, span)[:, colour]


def gather(model: Model, found: Scan, options: Options) -> Rows:
    results = spooled(iter_transform(Overview, model, found, options))
    limits = training_limits(model, LEVEL)
    n, farthest = results.shape[0], _farthest(results, limits)
    name_label, colourings = _roles(found, n)
    wanted = np.arange(n) if n <= _MOST_NAMED else np.array(list(farthest), int)
    names = {} if name_label is None else _names(found, name_label, wanted)
    encoded = (np.column_stack([c.encode(chunk[str(c.title)]) for c in colourings]) for chunk in found.label_chunks())
    codes = spooled(encoded) if colourings else None
    return Rows(model, results, limits, farthest, colourings, codes, name_label, names)


def _names(found: Scan, label: str, rows: Array) -> dict[int, object]:
    names: dict[int, object] = {}
    chunks, start = found.label_chunks(), 0
    while len(names) < len(rows):
        values = next(chunks)[label]
        names |= {row: values[row - start] for row in rows.tolist() if 0 <= row - start < len(values)}
        start += len(values)
    return names


def _farthest(results: Source, limits: ControlLimits) -> dict[int, Array]:
    t2, q = (limit or np.inf for limit in limits)
    found: list[tuple[float, int, Array]] = []
    for span, block in blocks(results):
        excess = np.maximum(block[:, 0] / t2, block[:, 1] / q)
        over = np.flatnonzero(excess > 1)
        rows = over[np.argsort(-excess[over], kind="stable")[:_FARTHEST]]
        found += [(-excess[row], span.start + int(row), block[row, :2].copy()) for row in rows]
        found = sorted(found, key=lambda entry: entry[:2])[:_FARTHEST]
    return {row: statistics for _, row, statistics in found}


def _roles(found: Scan, n: int) -> tuple[str | None, list[Colouring]]:
    """The first label that names rows, and the first few that group or measure them."""
    tallies = {name: Tally() for name in found.label_names[:_MOST_TALLIES]}
    for chunk in found.label_chunks():
        for name, tally in tallies.items():
            if tally.complete or tally.numeric:
                tally.add(chunk[name])
    names, groups = [], []
    for name, tally in tallies.items():
        unique = not tally.complete or len(tally.counts) > n / 2
        if unique and (name.lower() in IDENTIFIERS or not tally.continuous):
            names.append(name)
        elif len(tally.counts) > 1:
            groups.append(colouring(tally, name))
    return next(iter(names), None), groups[:_MOST_COLOURINGS]
