"""Models written by hand in MLX, as an expert would: compiled, with one QKV product and fused kernels.

Each model has `convert`, which lays an export's weights out for it, and `build`, which takes
those and returns a function from NumPy arrays to NumPy arrays.
"""
