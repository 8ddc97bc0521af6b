import io
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from scipy import stats

from gpupca import PCA, plot
from gpupca.datasets import hald
from gpupca.plot.common import binned_ranges

AWKWARD = ["$5 and $6", r"$\frac$", "_hidden", "<b>&amp;", r"C:\new\$x", "Ωμέγα"]
# MATLAB's published results for the Hald table.
LATENT = np.array([517.7969, 67.4964, 12.4054, 0.2372])
COEFF = np.array([[-0.0678, -0.6460], [-0.6785, -0.0200], [0.0290, 0.7553], [0.7309, -0.1085]])
T2 = [3.3179, 2.0079, 0.5874, 1.7382, 0.2955, 0.4228, 3.2457, 2.6914, 1.3619, 2.9903, 2.4371, 1.3788, 1.5251]


def normal(n, d=3):
    return np.random.default_rng(0).normal(size=(n, d)) * np.linspace(3, 1, d)


def by_x(points):
    points = np.asarray(points)
    return points[np.argsort(points[:, 0])]


def legend(ax):
    entries = zip(ax.get_legend().get_texts(), ax.get_legend().legend_handles, strict=True)
    return {text.get_text(): to_rgb(mark.get_color()) for text, mark in entries}


def test_scree_shows_fractions_of_the_whole(ax):
    assert plot.scree(PCA(3).fit(hald()), ax=ax) is ax
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], LATENT[:3] / LATENT.sum(), atol=1e-6)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.8660, 0.9789, 0.9996], atol=1e-4)


def test_scores_are_the_published_ones(ax, device):
    assert plot.scores(PCA(device=device).fit(hald()), hald(), components=(1, 3), ax=ax) is ax
    points = by_x(ax.collections[0].get_offsets())
    np.testing.assert_allclose(points[-1], [36.8218, -4.5909], atol=1e-4)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("PC1 (86.6%)", "PC3 (2.1%)")


@pytest.mark.parametrize("whiten", [True, "zca"])
def test_whitened_scores_lie_on_the_components(ax, whiten):
    plot.scores(PCA(3, whiten=whiten).fit(hald()).model_, hald(), ax=ax)
    expected = (hald() - hald().mean(axis=0)) @ COEFF / LATENT[:2] ** 0.5
    np.testing.assert_allclose(by_x(ax.collections[0].get_offsets()), by_x(expected), atol=1e-3)


def test_one_component_is_drawn_against_the_row(ax):
    plot.scores(PCA(1).fit(hald()), hald(), ax=ax)
    np.testing.assert_allclose(by_x(ax.collections[0].get_offsets())[[0, -1]], [[1, 36.8218], [13, -26.9032]], 1e-5)


@pytest.mark.parametrize("n", [200, 300_000])
def test_each_row_has_its_labels_colour(ax, n):
    X = normal(n)
    pca = PCA(2).fit(X)
    plot.scores(pca, X, pd.Series(np.where(pca.transform(X)[:, 0] < 0, "left", "right"), name="side"), ax=ax)
    if ax.images:
        picture = ax.images[0].get_array()
        x = np.broadcast_to(np.linspace(*ax.images[0].get_extent()[:2], picture.shape[1]), picture.shape[:2])
        seen = (picture[..., 3] > 0) & (abs(x) > 0.2)
        x, colours = x[seen], picture[seen]
    else:
        x, colours = ax.collections[0].get_offsets()[:, 0], ax.collections[0].get_facecolors()
    key = legend(ax)
    assert key["left"] != key["right"] and len(x) >= 200 and ax.get_legend().get_title().get_text() == "side"
    np.testing.assert_allclose(colours[:, :3], [key["left" if at < 0 else "right"] for at in x])


def test_the_grid_counts_every_row_or_says_why_not(ax):
    X = normal(300_000)
    pca = PCA(2, missing="drop").fit(X)
    X[:3, 0], X[-1] = np.nan, 1e6
    plot.scores(pca, X, ax=ax)
    (left, right, bottom, top), counts = ax.images[0].get_extent(), ax.images[0].get_array().filled(0)
    x, y = pca.transform(X[3:-1]).T
    expected = np.histogram2d(y, x, counts.shape, [(bottom, top), (left, right)])[0]
    assert counts.sum() == len(x) and right < 50
    np.testing.assert_array_equal(counts, expected)
    assert ax.texts[0].get_text() == "Not shown: 3 rows with missing values; 1 row far outside the view"


def test_row_order_hides_no_group(ax):
    X = normal(200_000)
    plot.scores(PCA(2).fit(X), X, np.repeat(["first", "last"], 100_000), ax=ax)
    picture = ax.images[0].get_array()
    first = np.isclose(picture[picture[..., 3] > 0][:, :3], legend(ax)["first"]).all(axis=1)
    assert 0.45 < first.mean() < 0.55


@pytest.mark.parametrize(
    ("labels", "entries"),
    [
        ([10, 2, 1.0], ["1", "2", "10"]),
        (np.array(["10", "2", "NA"]), ["2", "10", "NA"]),
        (["B10", None, "b2", ""], ["b2", "B10", "no label"]),
        (np.array([True, False]), ["False", "True"]),
        (np.arange(30), [*map(str, range(20)), "10 other labels"]),
        (np.array([np.nan]), ["no label"]),
        (np.array(["2020-01-02", "NaT"], "M8[D]"), ["2020-01-02", "no label"]),
        (np.arange(18, 60), None),
        (np.array([0.5, 0.25, np.nan, np.inf, 3]), None),
        (["0.5", "1.5", "", "NA", "7"], None),
    ],
)
def test_labels_give_groups_or_a_scale(ax, labels, entries):
    X = normal(len(labels) * 6)
    plot.scores(PCA(2).fit(X), X, labels * 6 if isinstance(labels, list) else np.tile(labels, 6), ax=ax)
    ax.figure.draw_without_rendering()
    assert (ax.get_legend() and list(legend(ax)), len(ax.child_axes)) == (entries, entries is None)


def test_a_common_label_is_found_among_too_many_to_count(ax):
    X, labels = normal(300_000), np.char.add("id", np.arange(300_000).astype(str))
    labels[-500:] = "late"
    plot.scores(PCA(2).fit(X), X, labels, ax=ax)
    assert {"late", "other labels"} < legend(ax).keys() and len(legend(ax)) == 21


def test_one_extreme_label_leaves_the_scale_useful(ax):
    X = normal(1000)
    plot.scores(PCA(2).fit(X), X, np.append(np.linspace(0, 1, 999), 1e6), ax=ax)
    np.testing.assert_allclose(ax.child_axes[0].get_ylim(), [0, 1], atol=0.02)


def test_biplot_points_times_arrows_rebuild_the_data(ax):
    X = hald()[:, :2]
    plot.biplot(PCA().fit(X), X, names=range(13), ax=ax)
    ax.figure.draw_without_rendering()
    at = {text.get_text(): np.array(text.xy) for text in ax.texts}
    per_unit = np.ptp(ax.child_axes[0].get_xlim()) / np.ptp(ax.get_xlim())  # read off the upper ruler
    arrows = np.array([at["feature_1"], at["feature_2"]])
    np.testing.assert_allclose(by_x(np.column_stack([ax.collections[1].U, ax.collections[1].V])), by_x(arrows))
    np.testing.assert_allclose([arrows @ at[str(i)] * per_unit for i in range(13)], X - X.mean(axis=0), atol=1e-9)


def test_names_do_not_overlap(ax):
    X = normal(100)
    plot.scores(PCA(2).fit(X), X, names=[f"sample {i}" for i in range(100)], ax=ax)
    ax.figure.savefig(io.BytesIO())
    boxes = [super(type(text), text).get_window_extent() for text in ax.texts if text.get_visible()]
    assert len(boxes) > 40 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_loadings_are_the_largest_with_their_names(ax):
    plot.loadings(PCA().fit(pd.DataFrame(hald(), columns=list("abcd"))), 2, top=2, ax=ax)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["a", "c"]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], COEFF[[0, 2], 1] * LATENT[1] ** 0.5, 1e-4)


def test_loadings_of_a_spectrum_follow_the_wavelengths(ax):
    plot.loadings(PCA(1).fit(pd.DataFrame(normal(9, 50), columns=[str(900 - 2 * j) for j in range(50)])), ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), np.arange(900, 800, -2))


@pytest.mark.parametrize(
    ("shape", "place"), [(None, (1, 1)), ((4, 9), (0, 7)), ((3, 2, 6), (1, 1, 0)), ((2, 6, 3), (0, 2, 1))]
)
def test_images_put_each_feature_at_its_pixel(ax, shape, place):
    X = normal(50, 36)
    X[:, 7] *= 100
    plot.images(PCA(3).fit(X), shape, ax=ax)
    picture = ax.images[0].get_array()
    assert len(ax.images) == 3 and np.unravel_index(picture.argmax(), picture.shape) == place


def test_t2_chart(ax):
    plot.t2_chart(PCA(2).fit(hald()), hald(), level=0.7, ax=ax)
    limit = 2 * (13**2 - 1) / (13 * 11) * stats.f.ppf(0.7, 2, 11)
    values, alarms, line = ax.lines
    np.testing.assert_allclose(values.get_ydata(), T2, atol=1e-4)
    np.testing.assert_allclose(line.get_ydata(), limit)
    assert list(alarms.get_xdata()) == [1, 7] and ax.get_title("left").startswith("2 of 13 rows")


def test_q_chart_keeps_one_spike_among_many_rows(ax):
    X = normal(300_000)
    pca = PCA(2).fit(X)
    X[200_000, 2] = 100
    plot.q_chart(pca, X, ax=ax)
    q = ((X - X.mean(axis=0)) @ np.cross(*pca.components_)) ** 2
    row, value = ax.lines[1].get_xydata()[0]
    assert abs(row - 200_001) < 300 and value == pytest.approx(q.max(), 1e-4)
    assert ax.get_title("left").startswith(f"{(pca.squared_residual(X) > pca.control_limits()[1]).sum():,} of 300,000")


def test_stretches_do_not_depend_on_the_blocks():
    values = normal(6995)[:, 0]
    values[::11] = np.nan
    runs, edges = np.append(values, [np.nan] * 5).reshape(-1, 7), [0, 3, 14, 15, 4000, 6995]
    found = binned_ranges([(span, values[span]) for span in map(slice, edges, edges[1:])], len(values))
    np.testing.assert_allclose(found[1:], [f(runs, axis=1) for f in (np.nanmin, np.nanmean, np.nanmax)])


@pytest.mark.parametrize("draw", [plot.biplot, lambda pca, *_, ax, **__: plot.loadings(pca, ax=ax)])
def test_users_text_is_drawn_as_written(ax, draw):
    frame = pd.DataFrame(normal(6, 6), columns=AWKWARD)
    draw(PCA(2).fit(frame), frame, pd.Series([f"{text}!" for text in AWKWARD], name="$a$"), ax=ax)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    texts = set(ElementTree.fromstring(svg.getvalue()).itertext())
    assert texts >= set(AWKWARD) and (draw is not plot.biplot or texts >= {"$a$", *(f"{t}!" for t in AWKWARD)})


def test_labels_and_names_come_from_a_file(ax, tmp_path):
    path = tmp_path / "data.csv"
    pd.DataFrame(hald(), list("abcdefghijklm"), list("wxyz")).assign(kiln=[*"AB" * 6, "A"]).to_csv(path)
    plot.scores(PCA(2).fit(path), path, "kiln", names="row", ax=ax)
    assert list(legend(ax)) == ["A", "B"] and ax.texts[0].get_text() == "a"
    np.testing.assert_allclose(ax.texts[0].xy, [36.8218, -6.8709], atol=1e-4)
    with pytest.raises(ValueError, match=r"no label 'oven'\. Its labels are: row, kiln"):
        plot.scores(PCA(2).fit(path), path, "oven", ax=ax)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pca, X: plot.scores(pca, X, components=(0, 1)), "numbered from 1"),
        (lambda pca, X: plot.scores(pca, X, components=(1, 1)), "two different"),
        (lambda pca, X: plot.biplot(pca, X, components=(1, 3)), "the model has 2"),
        (lambda pca, X: plot.scores(pca, X, ["a"] * 12), "13 rows, but there are 12 labels"),
        (lambda pca, X: plot.scores(pca, X, X), r"shape \(13, 4\)"),
        (lambda pca, X: plot.scores(pca, X, "kind"), "Give the values"),
        (lambda pca, X: plot.scores(pca, pca.transform(X)), "expecting 4 features"),
        (lambda pca, X: plot.scores(pca, iter(())), "no rows"),
        (lambda pca, X: plot.images(pca, (3, 3)), "no picture of shape"),
        (lambda pca, X: plot.loadings(pca, top=0), "top must be"),
        (lambda pca, X: plot.q_chart(pca, X, level=99), "such as 0.99"),
        (lambda pca, X: plot.scree(PCA()), "not fitted"),
        (lambda pca, X: plot.scree(X), "not a numpy.ndarray"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(PCA(2).fit(hald()), hald())


def test_a_new_figure_by_default_and_no_scikit_learn():
    code = """
import sys, gpupca, matplotlib
matplotlib.use("agg")
from gpupca.fit.run import Options, fit
model = fit(gpupca.datasets.hald(), Options(2))
assert gpupca.plot.scree(model).figure is not gpupca.plot.scree(model).figure and "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
