"""Two simulated CUDA devices, whose tensors say "cuda:N" and are computed by CPU kernels.

`pytest --simulated-cuda -m cuda` installs them for the life of its process. They refuse operands
on different devices, draw random numbers of their own, and report what would make the host wait.

This is no run on a GPU. It tells nothing of speed, memory, or the results and limits of CUDA's
kernels. Streams, events, CUDA graphs, NCCL, `torch.Generator("cuda")`, `torch.save` of a device's
tensor and `pin_memory=True` in a factory are errors. `tensor.pin_memory()` only copies.
"""
