"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest

from tests.support.interpreter import gpu_path

pytest.importorskip("triton")


@pytest.fixture(params=["kernels", "torch"])
def device(request):
    """The device, while one of the GPU's two paths is in force."""
    with gpu_path(use_kernels=request.param == "kernels") as found:
        yield found
