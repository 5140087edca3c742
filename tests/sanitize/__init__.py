"""Every CUDA kernel at small sizes, to be run under compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest tests/sanitize

Without the variable, an access past one tensor lands in the same cached block and goes unseen. References run on the
CPU, so that the sanitizer spends its time on our kernels.
"""
