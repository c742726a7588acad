"""A tensor that is on a CUDA device to torch, and keeps its numbers in a CPU tensor."""

import copy

import torch
from torch import Tensor

from simulated_cuda import generators, waits
from simulated_cuda.devices import with_index
from simulated_cuda.kernels import attention, kernel_for
from simulated_cuda.placement import check_devices

_CPU = torch.device("cpu")
_operators = {}


class SimulatedTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if torch.is_inference_mode_enabled():
            return _run_for_inference(func, args, kwargs or {})
        return run(func, args, kwargs or {})

    def __repr__(self):
        return f"SimulatedTensor({self.numbers}, device='{self.device}')"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __deepcopy__(self, memo):
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol")
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            clone._is_param = True
        else:
            clone.grad = copy.deepcopy(self.grad, memo)
        return clone

    def data_ptr(self):
        return self.numbers.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()


def run(func, args, kwargs):
    """Every operation with an operand or a result on a device comes here, so it must be quick."""
    kernel, is_random, writes, reshapes = _operators.get(id(func)) or _describe(func)
    operands = []
    host_args = _unwrap(args, operands)
    host_kwargs = kwargs and dict(zip(kwargs, _unwrap(kwargs.values(), operands), strict=True))
    device = operands[0].device if operands else None
    for operand in operands[1:]:
        if operand.device != device:
            device = check_devices(func, args, operands)
            break
    if kwargs.get("device") is not None:
        device = with_index(kwargs["device"])
        host_kwargs["device"] = _CPU
    if waits.get_sync_debug_mode() and waits.makes_host_wait(func, args, kwargs):
        waits.report(func)
    if is_random:
        out = generators.draw(device, kernel, host_args, host_kwargs)
    else:
        out = kernel(*host_args, **host_kwargs)
    if not writes:
        return out if device == _CPU else _wrap(out, device)
    if reshapes or "out" in kwargs:
        written = args[0] if reshapes else kwargs["out"]
        if written.is_cuda:  # It takes on the new shape of its numbers.
            torch._C.TensorBase.data.__set__(written, _wrap(written.numbers, device))
        return written
    return args[0] if out is host_args[0] else _wrap(out, device)


def _run_for_inference(func, args, kwargs):
    """Without autograd, composite operations arrive whole."""
    if func is torch.ops.aten.scaled_dot_product_attention.default:
        return attention(*args, **kwargs)
    if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
        return out
    if func.is_view and not args[0].is_inference():  # Then neither is its view.
        with torch.inference_mode(False), torch.no_grad():
            return run(func, args, kwargs)
    return run(func, args, kwargs)


def _describe(func):
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    reshapes = torch.Tag.inplace_view in func.tags
    _operators[id(func)] = kernel_for(func), is_random, func._schema.is_mutable, reshapes
    return _operators[id(func)]


def _unwrap(values, operands):
    """`values` with CPU tensors in place of simulated ones. Adds all tensors to `operands`."""
    plain = []
    for value in values:
        kind = type(value)
        if kind is SimulatedTensor:
            operands.append(value)
            value = value.numbers
        elif kind is list:
            if value and type(value[0]) is not int:
                value = _unwrap(value, operands)
        elif issubclass(kind, Tensor):
            operands.append(value)
        plain.append(value)
    return plain


def _wrap(out, device):
    if type(out) is Tensor:
        tensor = Tensor._make_wrapper_subclass(
            SimulatedTensor,
            out.shape,
            out.stride(),
            out.storage_offset(),
            dtype=out.dtype,
            device=device,
        )
        tensor.numbers = out
        return tensor
    if isinstance(out, list | tuple):
        return type(out)([_wrap(part, device) for part in out])
    return out
