import gc
import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Tests start processes, which share a GPU's memory and must round as this one does.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's default has fewer bits.

# Tests run small programs once, so optimising them costs more than it saves.
QUICK_COMPILING = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",  # JAX 0.12 ignores it.
]


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="compile as a user's program does")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    # `worksteal` keeps neighbouring tests on one worker, where they share what it has compiled.
    if config.getoption("numprocesses", None) and config.option.dist == "no":
        config.option.dist = "worksteal"
    return (yield)


def pytest_configure(config):
    # Subprocesses inherit the flags, so they round as the tests that start them do.
    if not config.getoption("optimize"):
        os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    # The libraries are loaded now. Without this, each full collection walks all their objects.
    gc.freeze()


@pytest.fixture(autouse=True)
def promotion(request):
    """Tests run under strict promotion, unless marked `lenient` for another library's sake."""
    strict = request.node.get_closest_marker("lenient") is None
    with (
        jax.numpy_dtype_promotion("strict" if strict else "standard"),
        jax.numpy_rank_promotion("raise" if strict else "allow"),
    ):
        yield


@pytest.fixture
def on_cpu():
    """For a test that expects a CPU's random draws or programs, which differ by platform."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param
