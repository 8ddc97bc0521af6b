"""The planner and its costs, as pure functions of shapes."""

import math
from itertools import pairwise

import numpy as np
import pytest

import gpupca
from gpupca.backends.cpu import CPU
from gpupca.fit.plan import make_plan
from gpupca.options import Options, SampleSize, parse_bytes
from gpupca.solvers import costs
from gpupca.sources.base import COLUMNS, ROWS, Source

SOLVERS = ["covariance_eigh", "gram", "full", "krylov"]
SHAPES = {
    "tall": (1_000_000, 100),
    "wide": (200, 500_000),
    "square": (20_000, 20_000),
    "modest": (3_000, 1_000),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))


class Outline(Source):
    """A matrix with a shape and no values."""

    def __init__(self, shape, dtype="float32", density=None, on_disk=False):
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.on_disk = on_disk
        if density:
            self.nonzeros = int(density * math.prod(shape))
            self.chunk_shape = (1, shape[1])

    def read(self, rows, columns):
        raise AssertionError("a plan reads nothing")


@pytest.fixture(autouse=True)
def fixed_machine(monkeypatch):
    monkeypatch.setattr(CPU, "n_threads", lambda: 4)
    monkeypatch.setattr(CPU, "free_memory", lambda: 64 * 10**9)


def plan_for(source, k=10, weighted=False, **settings):
    options = Options(k, device="cpu", **settings)
    return make_plan(source, options, options.problem(source.dtype, SampleSize.of(source.shape, None)), weighted)


def names(plan):
    return [str(attempt) for attempt in plan.attempts]


def routes_for(source, k=10, memory=math.inf):
    return costs.routes(costs.Workload(source.storage, k, False, True), costs.DeviceSpec.of(CPU, None, memory))


@pytest.mark.parametrize(
    ("source", "solver", "axis", "passes"),
    [
        (Outline(SHAPES["tall"]), "covariance_eigh", ROWS, 1),
        (Outline(SHAPES["tall"], on_disk=True), "covariance_eigh", ROWS, 1),
        (Outline(SHAPES["wide"]), "gram", COLUMNS, 2),
    ],
)
def test_a_short_side_is_solved_directly(source, solver, axis, passes):
    route = plan_for(source).route
    assert (route.solver, route.axis, route.passes) == (solver, axis, passes)


def test_a_large_square_is_iterated_only_for_a_few_components():
    source = Outline((8_000, 8_000))
    assert plan_for(source, 10).route.solver == "krylov"
    assert plan_for(source, 4_000).route.solver == "covariance_eigh"


def test_sparse_data_is_iterated_along_its_format_in_less_room_than_a_dense_copy():
    source = Outline((100_000, 20_000), density=0.01)
    plan = plan_for(source, 50)
    assert (plan.route.solver, plan.route.axis) == ("krylov", ROWS)
    assert plan.bytes < 4 * math.prod(source.shape) / 10


def test_few_rows_get_a_solver_that_finds_every_eigenvalue():
    source = Outline((500, 200_000), density=0.0001)
    assert routes_for(source, 2)[0].solver == "krylov"
    assert plan_for(source, 2).route.solver != "krylov"


@every_shape
@pytest.mark.parametrize("memory", ["64MB", "256MB", "4GB"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_every_attempt_keeps_the_budget(shape, memory, on_disk):
    plan = plan_for(Outline(shape, on_disk=on_disk), memory=memory)
    assert plan.memory == parse_bytes(memory)
    for route in (attempt.route for attempt in plan.attempts):
        assert route.bytes <= plan.memory
        assert 1 <= route.block_size <= shape[route.axis]
        assert route.bytes >= 4 * route.n_threads * route.block_size * shape[1 - route.axis]


@every_shape
def test_the_memory_that_an_error_asks_for_is_enough(shape):
    with pytest.raises(gpupca.BudgetError) as caught:
        plan_for(Outline(shape), memory="10KB")
    needed = str(caught.value).partition("needs ")[2].split()[0]
    assert plan_for(Outline(shape), memory=needed).bytes <= parse_bytes(needed)


def test_a_small_job_does_not_depend_on_what_is_free(monkeypatch):
    before = plan_for(Outline((30_000, 100)))
    monkeypatch.setattr(CPU, "free_memory", lambda: 1)
    assert str(plan_for(Outline((30_000, 100)))) == str(before)


def test_a_direct_solver_escalates_to_float64_and_then_squares_nothing():
    order = names(plan_for(Outline(SHAPES["tall"])))
    assert order[:2] == ["covariance_eigh in float32", "covariance_eigh in float64"]
    assert sorted(order[2:]) == ["full in float64", "krylov in float64"]


@pytest.mark.parametrize(("dtype", "tol"), [("float64", None), ("int32", None), ("float32", 1e-7)])
@every_shape
def test_a_tight_tolerance_skips_float32(shape, dtype, tol):
    assert {attempt.precision.name for attempt in plan_for(Outline(shape, dtype), tol=tol).attempts} == {"float64"}


def test_a_direct_solver_follows_the_iteration_only_if_that_stalls():
    plan = plan_for(Outline((20_000, 4_000)))
    assert names(plan)[:4] == [f"{s} in {p}" for s in ("krylov", "covariance_eigh") for p in ("float32", "float64")]
    assert [attempt.only_if_stalled for attempt in plan.attempts] == [False, False, True, True, False, False]


def test_with_no_room_for_a_direct_solver_only_the_iteration_is_planned():
    plan = plan_for(Outline(SHAPES["square"]), memory="256MB")
    assert {attempt.route.solver for attempt in plan.attempts} == {"krylov"}
    assert not plan.attempts[0].solver.keywords["options"].has_fallback


@every_shape
@pytest.mark.parametrize("k", [1, 100, 0.9])
@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_no_attempt_is_repeated(shape, k, dtype):
    attempts = plan_for(Outline(shape, dtype), k).attempts
    made = [(a.route.axis, a.precision, getattr(a.solver, "func", a.solver)) for a in attempts]
    assert len(set(made)) == len(made)
    assert attempts[-1].precision.name == "float64"


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(5_000, 100), (100, 5_000), (2_000, 2_000)], ids=str)
def test_a_named_solver_comes_first(solver, shape):
    assert plan_for(Outline(shape), solver=solver).route.solver == solver


def test_a_named_solver_that_cannot_fit_is_refused():
    with pytest.raises(gpupca.BudgetError, match="too large"):
        plan_for(Outline(SHAPES["tall"]), solver="gram")
    with pytest.raises(gpupca.BudgetError, match="auto"):
        plan_for(Outline(SHAPES["square"]), solver="full", memory="1GB")


def test_threads_are_limited_by_the_option_and_by_the_work():
    assert plan_for(Outline(SHAPES["tall"])).route.n_threads == 4
    assert plan_for(Outline(SHAPES["tall"]), threads=2).route.n_threads == 2
    assert plan_for(Outline((1_000, 10))).route.n_threads == 1


@pytest.mark.parametrize(
    ("dtype", "missing", "weighted", "passes"),
    [
        ("float32", "raise", False, (0, 0)),
        ("float32", "raise", True, (1, 1)),
        ("float32", "mean", False, (1, 1)),
        ("float32", "drop", False, (1, 2)),
        ("float32", "drop", True, (2, 2)),
        ("int8", "drop", False, (0, 0)),
    ],
)
def test_the_passes_for_weights_and_missing_values(dtype, missing, weighted, passes):
    assert plan_for(Outline(SHAPES["tall"], dtype), weighted=weighted, missing=missing).first_passes == passes


def test_the_printed_plan_has_every_attempt():
    plan = plan_for(Outline(SHAPES["tall"]))
    first, later = str(plan).splitlines()
    assert first.startswith("covariance_eigh on cpu in float32: 1 pass")
    assert later.endswith(", then ".join(names(plan)[1:]))


@every_shape
def test_every_solver_is_priced_from_both_sides_quickest_first(shape):
    routes = routes_for(Outline(shape))
    sides = [("covariance_eigh", ROWS), ("gram", COLUMNS), *((s, a) for s in SOLVERS[2:] for a in (ROWS, COLUMNS))]
    assert sorted((route.solver, route.axis) for route in routes) == sorted(sides)
    assert all(0 < quicker.seconds <= slower.seconds for quicker, slower in pairwise(routes))


def test_more_rows_cost_time_but_no_memory():
    few, many = (plan_for(Outline((n, 100))).route for n in (10**6, 10**8))
    assert many.seconds == pytest.approx(100 * few.seconds, rel=0.2)
    assert many.bytes == pytest.approx(few.bytes, rel=0.1)


def test_blocks_hold_whole_chunks_of_storage():
    source = Outline(SHAPES["tall"], on_disk=True)
    source.chunk_shape = (777, 100)
    assert plan_for(source).route.block_size % 777 == 0


@pytest.mark.parametrize(
    ("shape", "smallest", "dtype", "solver", "escalates"),
    [
        ((4_000, 80), 0.5, "float32", "auto", False),
        ((80, 4_000), 0.5, "float32", "auto", False),
        ((4_000, 80), 0.5, "float32", "krylov", False),
        ((4_000, 80), 1e-4, "float32", "auto", True),
        ((4_000, 80), 1e-7, "float64", "auto", True),
    ],
)
def test_a_fit_reports_one_of_its_attempts(shape, smallest, dtype, solver, escalates):
    random = np.random.default_rng(0)
    k = 6
    X = (random.normal(size=(shape[0], k)) * np.geomspace(1, smallest, k)) @ random.normal(size=(k, shape[1]))
    X += smallest / 10 * random.normal(size=shape)
    report = gpupca.PCA(k, svd_solver=solver, device="cpu").fit(X.astype(dtype)).report_
    order = names(plan_for(Outline(shape, dtype), k, solver=solver))
    assert (order.index(f"{report.solver} in {report.precision}") > 0) == escalates
