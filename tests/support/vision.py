import importlib.metadata
import importlib.util

import torch


def has_timm():
    """Also lets a CUDA build of torchvision be imported beside a CPU build of torch.

    It then cannot load its compiled operators, which no model here needs, but insists that two exist.
    """
    if importlib.util.find_spec("timm") is None:
        return False
    is_cpu = (importlib.metadata.version(name).endswith("+cpu") for name in ("torch", "torchvision"))
    if list(is_cpu) == [True, False]:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    return True
