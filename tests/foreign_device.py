"""A device that is not the CPU, without a GPU: tensors that say they are on "meta" and keep their values inside.

Emulated backends otherwise work on CPU tensors, where a forgotten `.to(device)` or `.cpu()` goes unnoticed. This
refuses what MPS refuses: tensors of two devices in one operation, float64, NumPy views and a second thread.

Given an emulated MPS, it puts torch's operations into that one's command buffers, where an abort can lose them. A copy
between the host and the device then ends its command buffer, as on a Mac, and is noted in `mps.unguarded_copies`.
"""

import sys
import threading
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from metal_emulation import STALE

DEVICE = torch.device("meta")
aten = torch.ops.aten


class Foreign(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, payload):
        if payload.dtype is torch.float64:
            raise TypeError("MPS has no float64")
        layout = {"strides": payload.stride(), "storage_offset": payload.storage_offset(), "dtype": payload.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, payload.shape, device=DEVICE, **layout)
        tensor.payload = payload
        return tensor

    def __getitem__(self, index):
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)  # "meta" would lose it

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.payload.untyped_storage()

    def set_(self, *place):
        with torch.inference_mode(False):
            return Foreign(torch.empty(0, dtype=self.dtype).set_(*place))

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        raise RuntimeError(f"{operation} ran on a thread that does not own the device ({threading.current_thread()})")


class ForeignDevice(TorchDispatchMode):
    """Within it, on this thread, DEVICE computes."""

    def __init__(self, mps=None):
        super().__init__()
        self.mps = mps

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        if operation._can_decompose():  # inference mode hands over `to`, `reshape` and their like whole
            with self:
                return operation.decompose(*arguments, **keywords)
        foreign, target = any(isinstance(x, Foreign) for x in tensors), keywords.get("device")
        if not foreign and target != DEVICE:
            return operation(*arguments, **keywords)
        may_mix = operation in (aten.copy_.default, aten.index.Tensor) or not foreign
        from_host = any(x.dim() and not isinstance(x, Foreign) for x in tensors)
        if from_host and not may_mix:
            raise RuntimeError(f"{operation} was given tensors of two devices")
        arguments_inside, keywords_inside = tree_map_only(Foreign, lambda x: x.payload, (arguments, keywords))
        to_host = target not in (None, DEVICE) or operation is aten._local_scalar_dense.default
        runs = self.queue(operation, crosses=from_host or to_host)
        if operation._schema.is_mutable:
            if runs:
                operation(*arguments_inside, **keywords_inside)
            return keywords.get("out", arguments[0])
        with torch.inference_mode(False), torch.no_grad():
            result = operation(*arguments_inside, **keywords_inside | ({"device": "cpu"} if target else {}))
            if not runs:
                result = tree_map_only(torch.Tensor, lambda x: torch.full_like(x, STALE), result)
            return result if target not in (None, DEVICE) else tree_map_only(torch.Tensor, Foreign, result)

    def queue(self, operation, crosses):
        """Whether the operation runs. Views and new memory are no work for the GPU."""
        if self.mps is None or operation.is_view or "empty" in str(operation) or operation is aten._unsafe_view.default:
            return True
        runs = self.mps.queue(str(operation))
        if crosses:
            places = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(sys._getframe()))
            self.mps.unguarded_copies.append(next(p for p in places if "/torch/" not in p and __file__ not in p))
            self.mps.synchronize()
        return runs
