import numpy as np

from gpupca.io import scan
from gpupca.io.matrices import chunks_of
from gpupca.sources.csr import dense


def values(found, features=None):
    return np.concatenate([dense(chunk) for chunk in chunks_of(found.matrix(features))])


def read(path, **options):
    return values(scan(path, **options))


def labels(found):
    return {name: column.tolist() for name, column in found.labels.items()}
