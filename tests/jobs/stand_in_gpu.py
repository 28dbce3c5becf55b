"""Makes the CPU behave as a GPU does in three ways: where tensors live, streams, and graphs."""

import threading
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainquake.host.probe.tensors import device, digest

_NATIVE = torch.cuda.CUDAGraph.__base__
#: Whether Adam's step counters are on the device, as they are after a load with `map_location`.
counters_moved = False
#: While the stream is busy: the copies that wait behind its work.
_queue = None
_capture = None


def _is_on_the_device(tensor):
    is_counter = tensor.dim() == 0 and not tensor.requires_grad
    is_random_state = tensor.dtype is torch.uint8
    return not (is_random_state or hasattr(tensor, "is_the_host_s")) and (counters_moved or not is_counter)


def keep_busy():
    """Until somebody waits for it."""
    global _queue
    _queue = []


def copy_to_cpu(tensor):
    target, source = torch.zeros_like(tensor), tensor.clone()
    target.is_the_host_s = True
    if _queue is None:
        return target.copy_(source)
    _queue.append((target, source))
    return target


def synchronize():
    global _queue
    for target, source in _queue or ():
        target.copy_(source)
    _queue = None


def _record_event():
    assert _capture is None, "an event was recorded during a capture"
    behind = _queue

    def query():
        assert _capture is None, "an event was queried during a capture"
        if behind is not None and behind is _queue and threading.current_thread() is threading.main_thread():
            # The trainer's thread asks only in order to wait.
            synchronize()
        return behind is None or behind is not _queue

    return types.SimpleNamespace(query=query)


class _Capture(TorchDispatchMode):
    """Notes each operation. What those wrote is undone at the end, since a capture computes nothing."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(args[0])]
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten" and not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result


def _capture_begin(graph, **_):
    global _capture
    _capture = graph.captured = _Capture().__enter__()


def _capture_end(graph):
    global _capture
    _capture = None
    graph.captured.__exit__(None, None, None)
    for tensor, before in reversed(graph.captured.overwritten):
        tensor.data.copy_(before)


@torch.no_grad()
def _replay(graph):
    for operation, args, kwargs, result in graph.captured.operations:
        for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
            if kept is not new:
                kept.copy_(new)


def install():
    device.is_on_a_device = digest.is_on_a_device = _is_on_the_device
    device.has_streams = lambda tensor: True
    stream = types.SimpleNamespace(query=lambda: _queue is None, record_event=_record_event)
    torch.cuda.current_stream = lambda device=None: stream
    torch.cuda.is_current_stream_capturing = lambda: _capture is not None
    # torch's own class stays, and its native methods are replaced.
    _NATIVE.capture_begin, _NATIVE.capture_end, _NATIVE.replay = _capture_begin, _capture_end, _replay
    torch.cuda.CUDAGraph._tracker = None


def new_graph():
    """Without the native constructor, which needs a GPU."""
    return super(_NATIVE, _NATIVE).__new__(torch.cuda.CUDAGraph)
