"""How much host memory is free, within a container's limit."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from time import monotonic

# Mount, limit, usage, and the page cache that the kernel would give back: cgroup versions 2 and 1.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def recently_free() -> int:
    """Asking takes as long as a modest fit, so an answer serves for a tenth of a second."""
    return _free_at(int(10 * monotonic()))


@lru_cache(maxsize=1)
def _free_at(tick: int) -> int:
    return free_host_memory()


def free_host_memory(root: Path = Path("/")) -> int:
    import psutil

    return max(min([psutil.virtual_memory().available, *_room_in_cgroups(root)]), 0)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """What each group above this process still allows."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controller]
        leaf = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (leaf, *leaf.parents)):
            try:
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stats.get(cache, 0))
                yield int((folder / limit).read_text()) - used
            except (OSError, ValueError):  # No such group here, or its limit is "max".
                continue
