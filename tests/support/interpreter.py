"""Runs the GPU path on a CPU: kernels in Triton's interpreter, and products with a tensor core's rounding.

The interpreter has no bfloat16 arithmetic, truncates where a GPU rounds, and with NumPy 2.4 cannot loop up
to a run-time bound. Those three are mended here. The kernels themselves run as they are.
"""

import contextlib
from unittest import mock

import numpy as np
import torch

import dpgrad.engine  # noqa: F401 - It imports every kernel.
from dpgrad import kernels
from tests.support import tensor_core

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@contextlib.contextmanager
def gpu_path(*, use_kernels=True, truncating=False):
    """The GPU's branches, on a real one if there is one. Otherwise `truncating` rounds as an H100."""
    verdict = kernels.KernelChoice(use_kernels, "set by a test")
    with contextlib.ExitStack() as stack:
        for kernel in kernels.KERNELS:
            stack.enter_context(mock.patch.dict(kernel.verdicts, {DEVICE: verdict}))
        if DEVICE.type == "cpu":
            product = tensor_core.product if truncating else _float32_product
            stack.enter_context(_torch_as_on_a_gpu(product))
            if use_kernels:
                stack.enter_context(_mended_interpreter(product))
        yield DEVICE
        assert all(kernel.verdicts[DEVICE] == verdict for kernel in kernels.KERNELS), kernels.paths(DEVICE)


def _float32_product(first, second, start=0):
    return torch.matmul(first.float(), second.float()) + start


@contextlib.contextmanager
def _torch_as_on_a_gpu(product):
    plain_bmm, plain_addmm = torch.bmm, torch.addmm

    def bmm(first, second, out_dtype=None):
        return plain_bmm(first, second) if out_dtype is None else product(first, second)

    def addmm(total, first, second, out_dtype=None, **options):
        if out_dtype is None:
            return plain_addmm(total, first, second, **options)
        terms = options["alpha"] * product(first[None], second[None])[0]
        return options["out"].copy_(terms + total if options["beta"] else terms)

    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)),  # Collectives ask.
        mock.patch.multiple(torch, bmm=bmm, addmm=addmm),
    ):
        yield


@contextlib.contextmanager
def _mended_interpreter(product):
    import triton.language as tl
    from triton.runtime import interpreter

    builder, plain_patch = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor
    plain_truncation = builder.create_fp_trunc

    def patch(tensor, scope):
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def dot(self, first, second, total, *_):
        if first.dtype == tl.float32:
            return interpreter.TensorHandle(first.data @ second.data + total.data, tl.float32)
        a, b = ((h.data.astype(np.uint32) << 16).view(np.float32) for h in (first, second))
        result = total.data.copy()
        # Truncating is slow, so the padding of a tile is left out.
        rows, columns = (used | (product is not tensor_core.product) for used in (a.any(1), b.any(0)))
        parts = a[rows], b[:, columns], result[np.ix_(rows, columns)]
        if rows.any() and columns.any():
            result[np.ix_(rows, columns)] = product(*(torch.from_numpy(x)[None] for x in parts))[0].numpy()
        return interpreter.TensorHandle(result, tl.float32)

    def narrowed(self, source, kind):
        if kind.scalar != tl.bfloat16:
            return plain_truncation(self, source, kind)
        rounded = torch.from_numpy(np.ascontiguousarray(source.data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    with (
        mock.patch.object(interpreter, "_patch_lang_tensor", patch),
        mock.patch.multiple(builder, create_dot=dot, create_fp_trunc=narrowed),
        np.errstate(all="ignore"),
    ):
        yield
