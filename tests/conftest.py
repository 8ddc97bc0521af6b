import pytest
from hypothesis import HealthCheck, settings

from gpupca.backends import cuda
from tests import standin

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "standin", "gpu"])
def device(request):
    """The `device` argument for the CPU, the strict stand-in for CuPy, and a real card where there is one."""
    if request.param == "standin":
        with standin.installed():
            yield "cuda"
    elif request.param == "gpu" and not cuda.count():
        pytest.skip("no GPU")
    else:
        yield "cpu" if request.param == "cpu" else "cuda"
