"""The kernels, products and factorisations, against NumPy in float64."""

import numpy as np
import pytest
import scipy.sparse

from gpupca.backends import cuda
from gpupca.backends.protocol import FLOAT32, FLOAT64
from tests.standin import installed
from tests.standin import machine as standin

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.copy().T,
    "sliced": lambda x: x[1:, 1:],
    "strided": lambda x: x[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "one column": lambda x: x[:, 1:2],
    "one row": lambda x: x[1:2],
}
STORED = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
STORED += ["float16", "bfloat16", "float32", "float64"]


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def relative_error(product, block):
    exact = block.astype(np.float64).T @ block.astype(np.float64)
    return (np.abs(product - exact) / np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))).max()


@pytest.mark.parametrize("stored", STORED)
def test_every_dtype_is_shifted_and_summed(gpu, stored):
    if stored == "bfloat16":
        stored = pytest.importorskip("ml_dtypes").bfloat16
    X = (normal(700, 5) * 40).astype(np.int64).astype(stored)  # unsigned types wrap to their top
    shift = np.arange(5.0)
    block = gpu.asarray(X)
    out, sums = gpu.shift_and_sum(block, gpu.asarray(shift), FLOAT64.dtype)
    expected = X.astype(np.float64) - shift
    np.testing.assert_array_equal(out.get(), expected)
    np.testing.assert_allclose(sums.get(), expected.sum(axis=0), rtol=1e-13)
    np.testing.assert_allclose(gpu.squares(block).get(), (X.astype(float) ** 2).sum(axis=0), 1e-13)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 4), (1031, 7), (45, 301)])
def test_every_layout_is_shifted_and_scaled(gpu, layout, shape):
    whole = normal(*shape, dtype=np.float32)
    X, block = LAYOUTS[layout](whole), LAYOUTS[layout](gpu.asarray(whole))
    shift, factor = normal(2, X.shape[1], dtype=np.float32)
    scaled = gpu.shift(block, *map(gpu.asarray, (shift, factor)), FLOAT32.dtype)
    np.testing.assert_array_equal(scaled.get(), (X - shift) * factor)
    out, sums = gpu.shift_and_sum(block, gpu.asarray(shift), FLOAT32.dtype)
    expected = X - shift
    np.testing.assert_array_equal(out.get(), expected)
    assert sums.dtype == np.float64
    assert (abs(sums.get() - expected.sum(axis=0, dtype=float)) <= 5e-7 * abs(expected).sum(axis=0)).all()
    np.testing.assert_array_equal(block.get(), X)


def test_a_large_offset_is_removed_before_narrowing(gpu):
    X = 1e9 + normal(50, 3)
    out = gpu.shift(gpu.asarray(X), gpu.xp.full(3, 1e9), None, FLOAT32.dtype)
    np.testing.assert_array_equal(out.get(), (X - 1e9).astype(np.float32))


def test_non_finite_values_reach_the_sums(gpu):
    X = np.ones((300, 4), np.float32)
    X[299, 0], X[7, 1], X[100, 2] = np.nan, -np.inf, 1e6  # the last overflows float16
    shift = gpu.xp.zeros(4, dtype=np.float32)
    _, sums = gpu.shift_and_sum(gpu.asarray(X), shift, np.dtype(np.float16))
    np.testing.assert_array_equal(sums.get(), [np.nan, -np.inf, np.inf, 300])


def test_a_shift_of_the_wrong_length_is_refused(gpu):
    with pytest.raises(ValueError, match="each column"):
        gpu.shift(gpu.xp.ones((4, 3)), gpu.xp.ones(2), None, FLOAT64.dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 4), (2048, 6), (9001, 9), (4500, 67)])
def test_cross_products(gpu, layout, shape):
    for precision, bound in (FLOAT32, 1e-5), (FLOAT64, 1e-13):
        X = normal(*shape, dtype=precision.dtype)
        product = gpu.syrk(LAYOUTS[layout](gpu.asarray(X)), precision)
        assert relative_error(product.get(), LAYOUTS[layout](X)) < bound


def test_a_wide_block_is_multiplied_in_several_batches(gpu):
    X = normal(6200, 1100, dtype=np.float32)
    assert relative_error(gpu.syrk(gpu.asarray(X), FLOAT32).get(), X) < 1e-5


@pytest.mark.parametrize("transposed", [False, True])
def test_eight_bit_products_are_exact(gpu, transposed):
    if standin.current:
        standin.gpu().bias = 0  # The stand-in's applies even to sums that float32 holds.
    X = np.random.default_rng(0).integers(0, 256, (250, 99), dtype=np.uint8)
    precision = gpu.precisions(X.dtype)[0]
    block = gpu.shift(gpu.asarray(X), gpu.xp.full(99, 255, dtype=np.float32), None, precision.dtype)
    exact = X.astype(np.int64) - 255
    block, exact = (block.T, exact.T) if transposed else (block, exact)
    np.testing.assert_array_equal(gpu.syrk(block, precision).get(), exact.T @ exact)


def test_a_precisions_stated_error_holds_on_other_data(gpu):
    X = (normal(20_000, 40) + normal(20_000, 1)).astype(np.float16).astype(np.float32)
    precision = gpu.precisions(X.dtype)[0]
    assert relative_error(gpu.syrk(gpu.asarray(X), precision).get(), X) < 2 * precision.error + 1e-6


@pytest.mark.parametrize("layout", ["rows", "columns", "sliced"])
def test_values_on_a_grid_are_rounded_without_bias(gpu, layout):
    whole = np.where(normal(40_001, 5) > 0, np.float32(1.0003), np.float32(-2.0006))
    X, block = LAYOUTS[layout](whole).astype(float), LAYOUTS[layout](gpu.asarray(whole))
    squares, change, variance, residue = gpu.round(block, 11, 0).get()
    errors = block.get() - X
    assert set(np.unique(block.get())) == {-2 - 2**-9, -2, 1, 1 + 2**-10}
    np.testing.assert_allclose([squares, residue], [(X**2).sum(axis=0), (errors**2).sum(axis=0)], rtol=1e-6)
    np.testing.assert_allclose(change, (X * errors).sum(axis=0), atol=1e-4)
    np.testing.assert_allclose(variance, ((X * errors) ** 2).sum(axis=0), rtol=0.25)
    assert (abs(change) < 4 * variance**0.5).all()  # To round to nearest would give 130 standard deviations.
    assert abs(np.corrcoef(errors / X, rowvar=False) - np.eye(X.shape[1])).max() < 0.025


def test_rounding_repeats_with_its_seed(gpu):
    def rounded(seed):
        gpu.round(block := gpu.asarray(normal(100, 3, dtype=np.float32)), 11, seed)
        return block.get()

    np.testing.assert_array_equal(rounded(1), rounded(1))
    assert 0.2 < (rounded(1) != rounded(101)).mean() < 0.5


@pytest.mark.parametrize("width", [65, 99])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_the_padding_of_odd_widths_does_not_reach_the_product(gpu, width, dtype):
    X = np.random.default_rng(0).integers(0, 100, (4500, width)).astype(dtype)
    for precision in gpu.precisions(X.dtype):
        block = gpu.shift(gpu.asarray(X), gpu.xp.zeros(width, dtype=np.float32), None, precision.dtype)
        assert relative_error(gpu.syrk(block, precision).get(), X) < 3e-5


def test_a_long_float32_product_is_summed_in_runs(gpu):
    a, b = gpu.xp.full((3, 1_000_000), 1.1, dtype=np.float32), gpu.xp.ones((1_000_000, 2), dtype=np.float32)
    np.testing.assert_allclose(gpu.matmul(a, b).get(), 1.1e6, rtol=3e-5)


def test_a_device_that_truncates_more_gets_shorter_runs():
    runs = []
    for bias in 5e-9, 1e-8:
        with installed(bias=bias):
            runs.append(cuda.open_device(0).precisions(FLOAT32.dtype)[0].run)
    assert runs == [2048, 1024]


def test_float32_stays_float32_where_cublas_would_make_it_tf32():
    with installed(tf32="always"):
        gpu, X = cuda.open_device(0), normal(64, 64, dtype=np.float32)
        assert relative_error(gpu.matmul(gpu.asarray(X.T), gpu.asarray(X)).get(), X) < 1e-6


@pytest.mark.parametrize(
    ("hardware", "dtype", "names"),
    [
        ({}, "float32", "tf32 float32 float64"),
        ({}, "float16", "tf32 float32 float64"),
        ({"capability": (8, 9)}, "int16", "tf32 float32 float64"),
        ({}, "uint8", "float16 tf32 float32 float64"),
        ({"bias": 1e-6}, "bool", "float32 float64"),
        ({"tf32": "unsupported"}, "float32", "float32 float64"),
        ({"capability": (7, 5)}, "float32", "float32 float64"),
        ({"capability": (7, 5)}, "int8", "float16 float32 float64"),
        ({"capability": (6, 1)}, "int8", "float32 float64"),
    ],
)
def test_only_precisions_that_pass_the_self_test_are_offered(hardware, dtype, names):
    with installed(**hardware):
        assert [precision.name for precision in cuda.open_device(0).precisions(np.dtype(dtype))] == names.split()


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", ["rows", "columns", "reversed", "one column"])
def test_matmul(gpu, left, right):
    A = normal(20, 13)
    B = normal(LAYOUTS[left](A).shape[1], 4, dtype=np.float32)
    product = gpu.matmul(LAYOUTS[left](gpu.asarray(A)), LAYOUTS[right](gpu.asarray(B)))
    np.testing.assert_allclose(product.get(), LAYOUTS[left](A) @ LAYOUTS[right](B), atol=1e-13, rtol=0)


@pytest.mark.parametrize("shapes", [((5,), (5, 3)), ((3, 5), (5,)), ((5,), (5,)), ((3, 0), (0, 2))])
def test_matmul_of_vectors_and_empty_matrices(gpu, shapes):
    a, b = (normal(*shape) for shape in shapes)
    np.testing.assert_allclose(gpu.matmul(gpu.asarray(a), gpu.asarray(b)).get(), a @ b, strict=True)


def test_cupy_tf32_changes_no_product(machine, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    gpu, X = cuda.open_device(0), normal(64, 64, dtype=np.float32)
    block = gpu.asarray(X)
    assert relative_error((block.T @ block).get(), X) > 1e-5
    assert relative_error(gpu.matmul(block.T, block).get(), X) < 1e-6
    assert relative_error(gpu.syrk(block, FLOAT32).get(), X) < 1e-6


def test_a_sparse_product_leaves_the_callers_matrix_alone(gpu):
    import cupyx.scipy.sparse

    untidy = scipy.sparse.csr_matrix(([1.0, 2.0, 4.0, 8.0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    matrix = cupyx.scipy.sparse.csr_matrix(untidy)
    np.testing.assert_array_equal(gpu.matmul(matrix, gpu.xp.eye(3)).get(), [[2, 0, 5], [0, 8, 0]])
    assert matrix.indices.get().tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("rank", [0, 2, 6])
def test_factorisations(gpu, rank):
    X = normal(9, rank) @ normal(rank, 6)
    scatter, exact = X.T @ X, np.linalg.svd(X, compute_uv=False)
    values, vectors = (part.get() for part in gpu.eigh(gpu.asarray(scatter), 4))
    np.testing.assert_allclose(values, exact[:4] ** 2, atol=1e-11)
    np.testing.assert_allclose(scatter @ vectors, vectors * values, atol=1e-11)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(4), atol=1e-13)
    for matrix in X, X.T:
        values, vectors = (part.get() for part in gpu.svd(gpu.asarray(matrix)))
        np.testing.assert_allclose(values, exact, atol=1e-12)
        np.testing.assert_allclose((vectors * values**2) @ vectors.T, matrix.T @ matrix, atol=1e-11)
        R = gpu.qr_r(gpu.asarray(matrix)).get()
        assert len(R) == 6
        np.testing.assert_allclose(np.triu(R).T @ R, matrix.T @ matrix, atol=1e-11)
    R = gpu.cholesky(gpu.asarray(scatter + np.eye(6))).get()
    np.testing.assert_allclose(np.triu(R).T @ R, scatter + np.eye(6), atol=1e-11)


def test_a_triangle_does_not_keep_its_block_alive(machine):
    gpu = cuda.open_device(0)
    triangle = gpu.qr_r(gpu.asarray(normal(1000, 5)))
    assert machine.gpus[0].used == triangle.nbytes


@pytest.mark.parametrize("order", ["C", "F"])
def test_long_sums_of_float32_squares_do_not_drift(gpu, monkeypatch, order):
    from gpupca.backends.cuda import columns

    monkeypatch.setattr(columns, "THREADS", 1)
    X = np.full((100_003, 3), 1.1, np.float32, order)
    np.testing.assert_allclose(gpu.squares(gpu.asarray(X)).get(), (X.astype(float) ** 2).sum(0), 3e-7)


def test_cholesky_of_an_indefinite_matrix_raises(gpu):
    with pytest.raises(np.linalg.LinAlgError):
        gpu.cholesky(gpu.asarray(np.diag([1.0, -1.0])))


@pytest.mark.parametrize("fault", ["status", "nan", "error"])
@pytest.mark.parametrize(
    ("routine", "method"), [("eigh", "eigh"), ("svd", "svd"), ("qr", "qr_r"), ("cholesky", "cholesky")]
)
def test_no_factorisation_fails_silently(machine, routine, method, fault):
    gpu = cuda.open_device(0)
    machine.failing[routine] = fault
    with pytest.raises(np.linalg.LinAlgError, match=routine):
        getattr(gpu, method)(gpu.xp.eye(3), *[2][: method == "eigh"])
