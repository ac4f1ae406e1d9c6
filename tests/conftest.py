import gc
import os
import secrets
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

if not torch.cuda.is_available():  # Triton reads this when it is imported, as it is with dpgrad's checks.
    os.environ["TRITON_INTERPRET"] = "1"

from dpgrad.checks.flow import watch
from tests.support.keys import seeded_keys

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Its examples would otherwise go by the numbers in whichever of our modules a worker has imported so far.
providers._get_local_constants = lambda: providers._local_constants
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that is built.
os.environ["OMP_NUM_THREADS"] = "1"  # For the programs that tests start. Each core has a worker already.
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _imports_frozen():
    """The garbage collector would otherwise walk all of torch and transformers, again and again."""
    gc.collect()
    gc.freeze()


def seeded(request):
    torch.manual_seed(0)
    keys = seeded_keys(request.node.nodeid, os.environ.get("DPGRAD_TEST_KEYS"))
    with mock.patch.object(secrets, "token_bytes", keys):
        yield


_seeded_module = pytest.fixture(seeded, autouse=True, scope="module", name="_seeded_module")
_seeded_test = pytest.fixture(seeded, autouse=True, name="_seeded_test")


@pytest.fixture(autouse=True)
def _unwatched():
    """A batch that was never stepped on is watched until the garbage collector takes it."""
    yield
    watch._watch.loops.clear()
    for scope in list(watch._watch.open):
        watch.end(scope)
    watch.leave(watch)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
