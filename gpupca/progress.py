"""The progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpupca.options import Options
from gpupca.sources.base import Blocking, Source, Stream


class Progress:
    """A bar over the bytes read, which grows if the job takes more passes than were planned."""

    def __init__(self, label: str, total: float | None) -> None:
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # It would leave a thread behind.

        self.bar = Bar(desc=label, total=total, unit="B", unit_scale=True, dynamic_ncols=True)

    def advance(self, count: float, pass_bytes: float = 0) -> None:
        bar = self.bar
        with bar.get_lock():
            if bar.total is not None and bar.n + count > bar.total * (1 + 1e-9):
                bar.total += pass_bytes
            bar.update(count if bar.total is None else min(count, bar.total - bar.n))

    def expect(self, matrix: Source | Stream, chunk: Source) -> None:
        """A stream's size in bytes can be told from its first chunk, if its number of rows is known."""
        rows = matrix.rows if isinstance(matrix, Stream) else matrix.shape[0]
        if self.bar.total is None and rows and chunk.shape[0]:
            self.bar.total = chunk.storage.bytes * rows / chunk.shape[0]

    def blocking(self, source: Source, blocking: Blocking) -> Blocking:
        whole = source.storage.bytes
        return Blocking(
            blocking.axis,
            blocking.size,
            blocking.n_threads,
            lambda lines: self.advance(whole * lines / source.shape[blocking.axis], whole),
        )


@contextmanager
def progress_bar(options: Options, label: str, total: float | None) -> Iterator[Progress | None]:
    if not options.progress:
        yield None
        return
    progress = Progress(label, total)
    with progress.bar as bar:
        yield progress
        bar.total = bar.n
