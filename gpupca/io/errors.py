"""What every reader says when a file holds no matrix, several, or a damaged one."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO

from gpupca._types import DType
from gpupca.errors import Hint, Message

Shape = tuple[int, ...]
LONGEST_LINE = 2**26  # characters
LONGEST_CELL = 2**24
MAX_UNCHECKED = 2**31  # bytes that a header may claim, whatever the file's size
_MAX_COMPRESSION = 50_000


class ReadError(ValueError):
    """A file cannot be read as it was asked for."""

    def __init__(self, *parts: str | Hint) -> None:
        super().__init__(message := Message(*parts))
        if any(isinstance(part, Hint) for part in message.parts):
            self.add_note("These are keywords of gpupca.scan, whose result any method takes as its input.")


class LeftOutWarning(UserWarning):
    """Something that may be data is not read."""


def warn_left_out(note: str) -> None:
    warnings.warn(note, LeftOutWarning, stacklevel=2)


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Name the file in whatever its library raises: on damaged bytes, that can be any exception."""
    try:
        yield
    except (ReadError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise ReadError(f"Cannot read {path} as {kind}: {error}") from error


def read_line(file: IO[str], path: object) -> str:
    """A small compressed file can hold a line that no memory can."""
    line = file.readline(LONGEST_LINE + 1)
    if len(line) > LONGEST_LINE:
        raise long_line_error(path)
    return line


def long_line_error(path: object) -> ReadError:
    return ReadError(
        f"{path} has a line of over {LONGEST_LINE:,} characters, which is the limit. "
        "If it is not damaged, save it transposed, or as .npy."
    )


def listed(names: Sequence[object], limit: int = 8) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    # Control characters in a name must not act on the terminal.
    return ", ".join(name if name.isprintable() else repr(name) for name in map(str, names[:limit])) + more


def dimensions(shape: Sequence[int]) -> str:
    return " x ".join(f"{length:,}" for length in shape) or "scalar"


def choose(path: object, shapes: Mapping[str, Shape], key: str | None) -> str:
    """Which of a file's numeric arrays is the data: `key`, or else its only matrix."""
    if key in shapes:
        return str(key)
    matrices = [name for name, shape in shapes.items() if sum(length > 1 for length in shape) > 1]
    candidates = matrices or [name for name, shape in shapes.items() if math.prod(shape) > 1]
    if not candidates:
        raise ReadError(f"{path} holds no matrix of numbers.")
    if key is None and len(candidates) == 1:
        return candidates[0]
    problem = "holds several matrices" if key is None else f"has no matrix named {key!r}"
    offer = listed([f"{name} ({dimensions(shapes[name])})" for name in candidates], 30)
    raise ReadError(f"{path} {problem}.", choose_key(offer))


def choose_key(offer: str) -> Message:
    return Message(" Choose with ", Hint("key"), f" among: {offer}.")


def check_matrix(where: object, shape: Shape, dtype: DType) -> None:
    if dtype.kind == "c" or dtype.names in (("real", "imag"), ("r", "i")):
        raise ReadError(f"{where} holds complex numbers. Save their real parts or magnitudes, and read those.")
    if dtype.kind not in "biuf":
        raise ReadError(f"{where} holds {dtype} values, not real numbers.")
    if len(shape) < 2 or 0 in shape:
        raise ReadError(f"{where} has shape {shape}. PCA needs a matrix: samples in rows, features in columns.")


def check_claim(where: object, shape: Shape, size: int, stored: Callable[[], int], limit: int = MAX_UNCHECKED) -> None:
    """Refuse a header that asks for gigabytes which no compression could fit in the file."""
    if size > limit and size > _MAX_COMPRESSION * (n_bytes := stored()):
        raise ReadError(
            f"{where} claims to be {dimensions(shape)}, but stores only {n_bytes:,} bytes. "
            "It is damaged, or was never filled."
        )
