"""A stand-in for a CUDA card that carries values: graphs, device memory and messages in flight.

The product's own code runs on it unchanged, and Triton's interpreter does the arithmetic. What a
real card would punish is an error or a wrong result here too:

- A graph keeps addresses, and its work is done only when it is replayed. Reading a value back,
  uploading one or sending a message while it is recorded spoils the recording.
- Kernels take no host memory, and NumPy takes no device memory.
- A message's buffer holds NaN from its start until its wait, and must not be written meanwhile.
  A reduce-scatter sums only the rank's own share.

It shows neither speed nor races. `tests/emulated_gpu/card.py` puts compiled kernels in the place of
the interpreter's, and those do show races.
"""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import contextlib
import dataclasses
import functools
import types
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

import kernels_triton
from gpt2._backend import choice, hardware
from gpt2._ranks.group import Group
from gpt2._ranks.world import World
from kernels_triton import memory
from kernels_triton._support import device, graphs, launch, tiles

NAME = "Stand-in for CUDA"
_aten = torch.ops.aten


def _tensors(*arguments):
    """A tensor descriptor counts as the tensor that it describes."""
    leaves = [getattr(leaf, "base", leaf) for leaf in tree_leaves(arguments)]
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _put_on_device(tensor):
    tensor.untyped_storage().is_on_device = True
    return tensor


def _is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_device", False)


class _Scratch(dict):
    """The launchers' scratch memory, which lies on the device."""

    def __setitem__(self, key, tensor):
        super().__setitem__(key, _put_on_device(tensor))


class _Address:
    """Where a tensor lies. Like a pointer, it does not keep that memory alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise RuntimeError("CUDA error: a graph reached memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class _Graph:
    def __init__(self, card):
        self._card, self._calls, self._temporaries = card, [], []
        self.is_spoilt = False

    def capture_begin(self, pool, capture_error_mode):
        self._card.recording = self

    def capture_end(self):
        self._card.recording = None
        if self.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error in a capture")

    def add(self, function, args, kwargs, temporaries=()):
        def address(tensor):  # a scalar on the host is baked in
            return _Address(tensor) if _is_on_device(tensor) else tensor.clone()

        self._temporaries += temporaries
        self._calls.append((function, tree_map_only(torch.Tensor, address, (args, kwargs))))

    def replay(self):
        self._card.events.append("replay")
        with _disable_current_modes():
            for function, arguments in self._calls:
                args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
                function(*args, **kwargs)


class Card(TorchDispatchMode):
    """Sees each of PyTorch's operators. `events` lists, in order, what the host has asked of it.

    An event is "replay", a launched kernel's name, or a message: "start sum", "wait for gather".
    """

    def __init__(self, allocatable):
        super().__init__()
        self.recording, self.events, self._allocatable = None, [], allocatable

    def _refuse_in_a_graph(self, what):
        if self.recording is not None:
            self.recording.is_spoilt = True
            raise RuntimeError(f"CUDA error: {what} is not permitted while a graph is recorded")

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _tensors(args, kwargs)
        if function.is_view or not any(map(_is_on_device, inputs)):
            return function(*args, **kwargs)
        if function.namespace == "c10d" or function is _aten._local_scalar_dense.default:
            self._refuse_in_a_graph(function)
        elif any(tensor.ndim and not _is_on_device(tensor) for tensor in inputs):
            self._refuse_in_a_graph(f"{function} on host memory")
            if function is not _aten.copy_.default:
                raise RuntimeError(f"{function} expects all its tensors on the same device")

        if self.recording is not None and function._schema.is_mutable:
            self.recording.add(function, args, kwargs)
            outs = [kwargs[each.name] for each in function._schema.arguments if each.is_out]
            return tuple(outs) if len(outs) > 1 else [*outs, args[0]][0]
        result = function(*args, **kwargs)
        fresh = [_put_on_device(out) for out in _tensors(result) if not _is_on_device(out)]
        if self.recording is not None and fresh:

            def compute_again(*args, **kwargs):
                for out, values in zip(fresh, _tensors(function(*args, **kwargs)), strict=True):
                    out.copy_(values)

            self.recording.add(compute_again, args, kwargs, temporaries=fresh)
        return result

    def launching(self, run, name_of):
        def launch_kernel(kernel, *args, **kwargs):
            if not all(map(_is_on_device, _tensors(args, kwargs))):
                raise RuntimeError(f"{name_of(kernel)} was given host memory")
            with _disable_current_modes():
                if self.recording is not None:
                    return self.recording.add(functools.partial(run, kernel), args, kwargs)
                self.events.append(name_of(kernel))
                return run(kernel, *args, **kwargs)

        return launch_kernel

    def allocating(self, allocate):
        def allocate_on_device(*args, **kwargs):
            tensor = _put_on_device(allocate(*args, **kwargs))
            self._allocatable -= tensor.nbytes
            if self._allocatable < 0:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
            return tensor

        return allocate_on_device

    def transferring(self, transfer):
        def transfer_now(*args):
            self._refuse_in_a_graph(transfer.__qualname__)
            with _disable_current_modes():
                return transfer(*args)

        return transfer_now

    def sending(self, start, kind):
        def start_message(group, array, **options):
            if group.handle is None or not torch.is_tensor(array) or not _is_on_device(array):
                return start(group, array, **options)
            self._refuse_in_a_graph("a message")
            self.events.append(f"start {kind}")
            flat, poison = array.view(-1), torch.nan if array.is_floating_point() else -7
            with _disable_current_modes():
                before, travelling = flat.clone(), flat.clone()
                wait = start(group, travelling, **options)
                flat.fill_(poison)

            def finish():
                self._refuse_in_a_graph("a wait")
                self.events.append(f"wait for {kind}")
                own = group.own(len(flat)) if options.get("scatter") else slice(None)
                with _disable_current_modes():
                    wait()
                    if not (flat.isnan() | (flat == poison)).all():
                        raise RuntimeError("a buffer was written while its message was in flight")
                    before[own] = travelling[own]
                    flat.copy_(before)

            return finish

        return start_message


def _only_on_the_host(to_numpy):
    def checked(tensor, *args, **kwargs):
        # The interpreter and the transfers run with the card out of the way.
        if _is_on_device(tensor) and torch._C._len_torch_dispatch_stack():
            raise TypeError("can't convert a cuda tensor to numpy")
        return to_numpy(tensor, *args, **kwargs)

    return checked


@contextlib.contextmanager
def fake_cuda(arch="sm_90", allocatable=float("inf")):
    """In the block, commands find a GPU with the tiles of `arch`. Yields the `Card`.

    It reports 80 GB as free, but runs out once `allocatable` bytes have been asked for.
    """
    card, stream = Card(allocatable), types.SimpleNamespace(wait_stream=lambda other: None)
    divide = World.divide
    interpret = card.launching(GridExecutor.__call__, lambda executor: executor.fn.__name__)
    transfers = {name: card.transferring(getattr(memory, name)) for name in ("upload", "download")}
    replacements = {
        hardware: dict(gpu_vendor=lambda: "NVIDIA", missing_build_tool=lambda: None),
        choice: dict(_interpreting=lambda: False),
        device: dict(_INTERPRETER=dataclasses.replace(device._INTERPRETER, arch=arch, is_gpu=True)),
        tiles: dict(_measured={}),
        graphs: dict(recorder=functools.cache(graphs._Recorder)),
        launch: dict(_scratch=_Scratch()),
        kernels_triton: dict(zeros=card.allocating(memory.zeros), **transfers),
        memory: transfers,
        memory.Snapshot: dict(__init__=card.transferring(memory.Snapshot.__init__)),
        GridExecutor: dict(__call__=interpret),
        torch.Tensor: dict(numpy=_only_on_the_host(torch.Tensor.numpy)),
        World: dict(divide=lambda world, parts, on_gpu: divide(world, parts, False)),  # by gloo
        Group: dict(
            start_sum=card.sending(Group.start_sum, "sum"),
            start_gather=card.sending(Group.start_gather, "gather"),
        ),
        torch.cuda: dict(
            is_available=lambda: True,
            device_count=lambda: 8,
            set_device=lambda index: None,
            current_device=lambda: 0,
            get_device_name=lambda: NAME,
            get_device_capability=lambda: (9, 0),
            get_device_properties=lambda index: types.SimpleNamespace(uuid=index),
            mem_get_info=lambda: (80 * 10**9, 80 * 10**9),
            Stream=lambda index: stream,
            current_stream=lambda: stream,
            stream=lambda stream: contextlib.nullcontext(),
            graph_pool_handle=lambda: None,
            CUDAGraph=lambda: _Graph(card),
        ),
    }
    with contextlib.ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        yield stack.enter_context(card)
