"""Two simulated CUDA devices, whose tensors say "cuda:N" and are computed by CPU kernels.

`pytest --simulated-cuda -m cuda` installs them for the life of its process. They refuse operands
on different devices, draw random numbers of their own, and report what would make the host wait.

This is no run on a GPU. It tells nothing of speed, memory, the results of CUDA's kernels, streams,
pinned memory, CUDA graphs or NCCL.
"""
