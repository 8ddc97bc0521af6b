import numpy as np

from gpupca.formats import scan
from gpupca.formats.views import chunks_of
from gpupca.sources.sparse import dense


def values(found, features=None):
    return np.concatenate([dense(chunk) for chunk in chunks_of(found.matrix(features))])


def read(path, **options):
    return values(scan(path, **options))


def labels(found):
    return {name: column.tolist() for name, column in found.labels.items()}
