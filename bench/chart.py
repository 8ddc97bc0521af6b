"""The README's chart: how many times longer the peers take."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator


def draw(results, ours, path):
    rows = {name: row for name, row in results.items() if ours in row and len(row) > 1 and "ten times" not in name}
    figure = Figure(figsize=(8, 0.27 * len(rows) + 1.3), layout="constrained")
    ax = figure.subplots()
    for keeps, label, fill in (True, "keeps the accuracy promise", "#1f6fb2"), (False, "breaks it", "none"):
        points = [
            (result.seconds / row[ours].seconds, place)
            for place, row in enumerate(rows.values())
            for name, result in row.items()
            if name != ours and result.keeps_promise == keeps
        ]
        edge = fill if keeps else "#888"
        ax.scatter(*zip(*points, strict=True), facecolors=fill, edgecolors=edge, label=f"a peer that {label}", zorder=3)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xscale="log", xlabel="Time, as a multiple of gpupca's (2 CPU cores)", ylim=(len(rows) - 0.5, -0.5))
    ax.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], [f"{tick:g}" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.set_yticks(range(len(rows)), rows, fontsize=9)
    ax.grid(color="#e6e6e6")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
