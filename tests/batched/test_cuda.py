"""The batch on a card: where results stay, cuSOLVER's limits, and its silent failures."""

import numpy as np
import pytest

import gpupca
from gpupca import BatchedPCA
from gpupca.backends import cuda
from gpupca.backends.stacks import stacks_on
from tests.batched.members import KINDS, assert_each_is_its_own_pca, batch
from tests.standin import installed

X = batch(KINDS, 40, 24, "f4")


@pytest.fixture
def machine():
    with installed(gpus=2) as machine:
        yield machine


def on_card(array, index=0):
    card = cuda.open_device(index)
    with card.active():
        return card.asarray(array)


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize("k", [3, 0.9, "mle"])
def test_results_stay_on_the_inputs_card(machine, tmp_path, device, k):
    data, mask = on_card(X, 1), np.arange(40) < np.arange(30, 40)[:, None]
    pca = BatchedPCA(k, scale=True, device=device)
    scores = pca.fit_transform(data, sample_weight=on_card(mask, 1))
    results = [scores, pca.inverse_transform(scores), pca.components_, pca.mean_, pca.n_components_, pca.loadings_]
    assert {result.device.id for result in results} == {1}
    assert_each_is_its_own_pca(pca, X, mask)
    pca.save(tmp_path / "batch.npz")
    np.testing.assert_allclose(gpupca.load(tmp_path / "batch.npz").transform(X), scores.get(), atol=1e-4)


def test_lists_and_strided_batches_on_a_card(machine):
    members = [x[: 40 - at] for at, x in enumerate(X)]
    pca = BatchedPCA(2)
    scores = pca.fit_transform([on_card(x, 1) for x in members])
    assert_each_is_its_own_pca(pca, members)
    assert [(each.shape, each.device.id) for each in scores] == [((len(x), 2), 1) for x in members]
    with cuda.open_device(1).active():
        turned = on_card(X, 1).reshape(2, 5, 40, 24).swapaxes(0, 1)
    expected = BatchedPCA(2, device="cpu").fit(X.reshape(2, 5, 40, 24).swapaxes(0, 1)).explained_variance_
    np.testing.assert_allclose(pca.fit(turned).explained_variance_.get(), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="Member 1 is not on the same device"):
        pca.fit([on_card(X[0]), X[1]])


def test_products_copy_no_transposed_stack(machine):
    card, data = cuda.open_device(0), on_card(X.astype(float))
    with card.active():
        before = machine.gpus[0].peak = machine.gpus[0].used
        products = stacks_on(card).syrk(data), stacks_on(card).syrk(data.mT)
    assert machine.gpus[0].peak - before == sum(product.nbytes for product in products)
    np.testing.assert_allclose(products[0].get(), X.astype(float).mT @ X)
    np.testing.assert_allclose(products[1].get(), X.astype(float) @ X.mT)


@pytest.mark.parametrize(
    ("limit", "value", "most"), [("MAX_MATRICES", 4, 4), ("MAX_VALUES", 2000, 3), ("JACOBI_ORDER", 8, 1)]
)
def test_stacks_are_split_below_the_solvers_limits(machine, monkeypatch, limit, value, most):
    import cupy

    from gpupca.backends.cuda import linalg

    sizes, eigh = [], cupy.linalg.eigh
    monkeypatch.setattr(linalg, limit, value)
    monkeypatch.setattr(cupy.linalg, "eigh", lambda a: sizes.append(a.size // a.shape[-1] ** 2) or eigh(a))
    assert_each_is_its_own_pca(BatchedPCA(10, device="cuda").fit(X), X)
    assert max(sizes) == most


@pytest.mark.parametrize("fault", ["nan", "status"])
@pytest.mark.parametrize("routine", ["eigh", "cholesky", "svd"])
def test_a_failing_solver_makes_the_members_climb(machine, routine, fault):
    cuda.open_device(0)
    machine.failing[routine] = fault
    pca = BatchedPCA(3, svd_solver="full" if routine == "svd" else "auto", device="cuda").fit(X)
    assert np.delete(pca.rung_, KINDS.index("constant")).all()
    assert_each_is_its_own_pca(pca, X)


@pytest.mark.parametrize("part", [0, 1])
def test_zeros_in_one_members_answer_make_only_that_member_climb(machine, monkeypatch, part):
    import cupy

    def spoilt(matrices, eigh=cupy.linalg.eigh):
        result = eigh(matrices)
        result[part][1] = 0
        return result

    cuda.open_device(0)
    monkeypatch.setattr(cupy.linalg, "eigh", spoilt)
    data = batch(["plain"] * 3, 40, 8)
    pca = BatchedPCA(device="cuda").fit(data)
    assert pca.rung_.tolist() == [0, 1, 0]
    assert_each_is_its_own_pca(pca, data)


def test_host_data_passes_through_a_small_card_and_through_two(machine):
    data = batch(["plain"] * 200, 64, 16, "f4")
    expected = BatchedPCA(3, device="cpu").fit_transform(data)
    cuda.open_device(0)
    np.testing.assert_allclose(BatchedPCA(3, device="cuda", memory=500_000).fit_transform(data), expected, atol=1e-4)
    assert machine.gpus[0].peak <= 500_000
    machine.gpus[0].limit = 600_000  # less than `memory` promises
    np.testing.assert_allclose(BatchedPCA(3, device="cuda", memory="1GB").fit_transform(data), expected, atol=1e-4)
    both = BatchedPCA(3, device="cuda:all", memory=500_000).fit_transform(data)
    np.testing.assert_allclose(both, expected, atol=1e-4)
    assert machine.gpus[1].peak > 100_000
