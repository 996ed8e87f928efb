import gc
import importlib.metadata
import os

# Machine code that is quick to make. XLA's own passes, and so FLOPs and memory, are unaffected.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] += " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # `reference.compiled` has the usual emitters
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # only profilers read them
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one GPU, if there is one
os.environ["MPLBACKEND"] = "agg"

import zlib

import jax
import pytest
from hypothesis import HealthCheck, settings

import perex

gc.set_threshold(100_000, 50, 100)  # tracing makes many objects, and few cycles
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=500)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--tuning", choices=["cpu", "gpu", "tpu"], help="run the tests under perex.tuning")
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run a fixed one in N of the tests")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % config.getoption("sample") == 0]


@pytest.fixture(autouse=True)
def _setting(request):
    """Values are compared with float64, so models multiply at the highest precision unless a test is about that."""
    precision = None if request.node.get_closest_marker("default_precision") else "highest"
    on_cpu = request.node.get_closest_marker("on_cpu")
    with (
        jax.default_matmul_precision(precision),
        jax.default_device(jax.devices("cpu")[0] if on_cpu else None),
        perex.tuning(None if on_cpu else request.config.getoption("tuning")),
    ):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
