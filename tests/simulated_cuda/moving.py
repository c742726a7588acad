"""`tensor.data = other` across devices, by which `Module.to` moves a parameter in place."""

import torch
from torch import Tensor, nn

from simulated_cuda.tensor import SimulatedTensor

_DATA = torch._C.TensorBase.data


def set_data(tensor, new):
    """torch refuses this between tensors of two classes, so their insides are swapped."""
    if not (tensor.is_cuda or new.is_cuda):
        _DATA.__set__(tensor, new)
    elif _layout(tensor) == _layout(new):
        tensor.numbers = new.numbers.detach()
    else:
        is_parameter, grad = isinstance(tensor, nn.Parameter), tensor.grad
        new = new.detach().clone().requires_grad_(tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, new)
        if type(new) is SimulatedTensor:
            tensor.__class__, tensor.numbers = SimulatedTensor, new.numbers
            tensor._is_param = is_parameter
        else:
            del tensor.numbers
            tensor.__class__ = nn.Parameter if is_parameter else Tensor
        if grad is not None:
            tensor.grad = grad.to(tensor)


def _layout(tensor):
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


data = property(_DATA.__get__, set_data)
