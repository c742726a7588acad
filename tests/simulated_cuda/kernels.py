"""The CPU kernels that stand in for CUDA's."""

import torch
from torch import Tensor

_HALVES = (torch.bfloat16, torch.float16)
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_SOFTMAXES = {"_softmax", "_log_softmax"}


def kernel_for(func):
    name = func.overloadpacket.__name__
    if name in _PRODUCTS and not func._schema.is_mutable:
        return _summing_in_fp32(func._op)
    if name in _SOFTMAXES:  # Only CUDA's turn fp16 into fp32 on the way, as autocast asks.
        return lambda x, dim, half_to_float: func(x.float() if half_to_float else x, dim, False)
    if name.removesuffix("_backward_data") in _SOFTMAXES:
        return lambda grad, out, dim, dtype: func(grad, out, dim, grad.dtype).to(dtype)
    return func._op


def _summing_in_fp32(kernel):
    """As a GPU does. It is also many times faster on a CPU without instructions for halves."""

    def run(*args, **kwargs):
        dtype = args[0].dtype
        if dtype not in _HALVES or any(isinstance(a, Tensor) and a.dtype != dtype for a in args):
            return kernel(*args, **kwargs)  # It refuses mixed formats.
        out = kernel(*[a.float() if isinstance(a, Tensor) else a for a in args], **kwargs)
        if isinstance(out, Tensor):
            return out.to(dtype)
        return tuple(None if part is None else part.to(dtype) for part in out)

    return run


def attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options
):
    """One fused operation where a GPU has one. torch would ask the driver which to take."""
    fusable = query.ndim == 4 and not dropout_p and not options.get("enable_gqa")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    if fusable and (attn_mask is None or not attn_mask.requires_grad):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale
        )[0]
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
    )[0]
