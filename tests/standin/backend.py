"""An accelerator for machines that have none. Importing this registers the device `standin` for good.

Its tensors are ordinary ones of a backend whose memory is the host's and whose kernels are the CPU's, so
results can be compared closely. As on a GPU, tensors of two devices cannot meet, `numpy()` fails, memory is
limited, the device has its own generator, and autograd runs on a thread that a fork loses. It shows nothing
of cuDNN, TF32, streams or speed.
"""

import weakref
from contextlib import contextmanager
from functools import partial

import torch
from torch._C import DispatchKey
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten, HostGenerator = torch.ops.aten, torch.Generator
# A GPU takes the CPU's tensors as indices in these.
INDEXING = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}


class Card(_DummyBackendModule):
    """`torch.standin`. Tests change its traits with monkeypatch."""

    capacity = 4 << 30  # bytes
    has_float64 = True  # Apple's GPUs have none
    has_kernels = True  # a card that the build does not support has none
    used = peak = 0

    def __init__(self):
        self.generator = HostGenerator()
        self.generator.seed()

    def mem_get_info(self, device=None):
        return self.capacity - self.used, self.capacity

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def claim(self, size):
        if size > self.capacity - self.used:
            raise torch.OutOfMemoryError(f"standin is out of memory: {size} bytes on top of {self.used}")
        self.used += size
        self.peak = max(self.peak, self.used)

    def release(self, size):
        self.used -= size


card = Card()
_setup_privateuseone_for_python_backend("standin", card)
DEVICE = torch.device("standin", 0)


class Generator(HostGenerator):
    """A backend written in Python cannot give torch generators, so this takes `torch.Generator`'s place."""

    on_card = weakref.WeakValueDictionary()  # by address, since kernels are given another Python object

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == "standin" else HostGenerator(device)

    def __init__(self, device):
        self.on_card[self._cdata] = self


def _adopt(memory):
    """The host's storage as the card's."""
    size = memory.nbytes()
    card.claim(size)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, size)
    storage.memory = memory
    weakref.finalize(storage, card.release, size)
    return storage


def _point(tensor, storage, offset, shape, strides=()):
    return aten.set_.source_Storage_storage_offset._op_dk(
        DispatchKey.CPU, tensor, storage, offset, shape, strides
    )


def _to_card(value, into=None):
    if isinstance(value, list | tuple):
        return type(value)(map(_to_card, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype in (torch.float64, torch.complex128) and not card.has_float64:
        raise TypeError("standin has no float64")
    tensor = torch._C._acc.create_empty_tensor((0,), value.dtype) if into is None else into
    return _point(
        tensor, _adopt(value.untyped_storage()), value.storage_offset(), value.shape, value.stride()
    )


def _to_host(value, strict=False):
    """The same memory as a tensor of the CPU."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            if strict and value.ndim:
                raise RuntimeError("Expected all tensors to be on the same device, but found standin and cpu")
            return value
        host = torch.empty(0, dtype=value.dtype, device="cpu")
        if value.numel():
            host.set_(value.untyped_storage().memory, value.storage_offset(), value.shape, value.stride())
        else:
            host.resize_(value.shape)
        host = host.conj() if value.is_conj() else host
        return host._neg_view() if value.is_neg() else host
    if isinstance(value, list | tuple):
        return [_to_host(item, strict) for item in value]
    if isinstance(value, HostGenerator) and value._cdata not in Generator.on_card:
        raise RuntimeError("Expected a 'standin' device type for generator but found 'cpu'")
    return torch.device("cpu") if isinstance(value, torch.device) else value


@contextmanager
def _drawing():
    """The CPU's kernels draw from the card's generator."""
    hosts = torch.get_rng_state()
    torch.set_rng_state(card.get_rng_state())
    try:
        yield
    finally:
        card.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(op, *args, **kwargs):
    schema = op._schema
    if not card.has_kernels and "empty" not in schema.name:
        raise RuntimeError("no kernel image is available for execution on the device")
    indices = 1 if schema.name in INDEXING else None
    given = {a.name: value for a, value in zip(schema.arguments, args, strict=False)} | kwargs
    hosted = {name: _to_host(value, place != indices) for place, (name, value) in enumerate(given.items())}
    numbers = any(
        type(given.get(a.name)) in (bool, int, float) for a in schema.arguments if str(a.type) == "Tensor"
    )
    call = op.overloadpacket if numbers else op  # a Python kernel gets a wrapped number unwrapped
    call = _drawing()(call) if torch.Tag.nondeterministic_seeded in op.tags else call
    result = call(*list(hosted.values())[: len(args)], **{name: hosted[name] for name in kwargs})
    written = [a.name for a in schema.arguments if a.is_write and isinstance(given.get(a.name), torch.Tensor)]
    for name in written:
        if hosted[name].shape != given[name].shape:
            _to_card(hosted[name], into=given[name])
    if schema.returns and schema.returns[0].alias_info:
        return given[written[0]] if len(written) == 1 else tuple(given[name] for name in written)
    return _to_card(result)


def _copy(source, target, non_blocking=False):
    _to_host(target).copy_(_to_host(source))
    return target


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, new, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    x, h = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new.lerp(hidden, (x[1] + h[1]).sigmoid()), from_input


_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # nothing is cast
_aten.impl("_copy_from", _copy, "PrivateUse1")
for _key in ("Conjugate", "Negative"):  # `_copy` reads these flags itself
    _aten.impl("_copy_from", torch.library.fallthrough_kernel, _key)
_aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
for _name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
    _space, _, _overload = _name.partition("::")
    if _space != "aten":
        continue
    _packet, _, _variant = _overload.partition(".")
    _op = getattr(getattr(aten, _packet), _variant or "default")
    if _op.is_view or _packet in ("set_", "is_set_to"):  # these touch no numbers
        _aten.impl(_op, partial(_op._op_dk, DispatchKey.CPU), "PrivateUse1")
    elif torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CompositeExplicitAutogradNonFunctional"):
        _aten.impl(_op, partial(_run, _op), "PrivateUse1")
for _op in (aten.convolution.default, aten.convolution_backward.default):
    _aten.impl(_op, partial(_run, _op), "PrivateUse1")

torch.Generator = Generator
# torch would ask for the card's allocator, which a backend written in Python cannot give either.
_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda self: (
    _adopt(_clone(self.memory)) if self.device == DEVICE else _clone(self)
)
