import jax
import pytest

from tests.oracles import import_nnx

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def promotion(request):
    """Tests run under strict promotion, unless marked `lenient` for another library's sake."""
    strict = request.node.get_closest_marker("lenient") is None
    with (
        jax.numpy_dtype_promotion("strict" if strict else "standard"),
        jax.numpy_rank_promotion("raise" if strict else "allow"),
    ):
        yield


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


def pytest_runtest_setup(item):
    if isinstance(item, pytest.DoctestItem) and "import nnx" in item.dtest.docstring:
        import_nnx()
