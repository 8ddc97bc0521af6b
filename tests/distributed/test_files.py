"""Files that the workers read give what they give on one machine."""

import numpy as np
import pandas as pd
import pytest

from gpupca import PCA, scan
from gpupca.cli.cluster import RemoteScan

STEPS = np.random.default_rng(0).integers(0, 900, (3000, 2))
TIMES = pd.DataFrame(STEPS + np.array([1_700_000_000_000_000_000, 0]), columns=["t", "x"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_long_integers_keep_their_digits_or_are_refused(tmp_path, suffix):
    pytest.importorskip("pyarrow")
    getattr(TIMES, f"to_{suffix}")(tmp_path / f"a.{suffix}", index=False)
    variances = PCA().fit(RemoteScan(scan(tmp_path), {})).explained_variance_
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(np.cov(STEPS.T))[::-1], rtol=1e-8)
    getattr(TIMES * 0 + 0.5, f"to_{suffix}")(tmp_path / f"b.{suffix}", index=False)
    with pytest.raises(ValueError, match="holds integers such as 17"):
        PCA().fit(RemoteScan(scan(tmp_path), {}))
