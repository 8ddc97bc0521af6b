"""Output files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Give a temporary path to write, which replaces `path` only if the block ends without error."""
    target = Path(path).resolve()  # Write through a link, as open() would.
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    draft = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{target.name[-50:]}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
