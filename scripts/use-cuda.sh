# Source this to make the provider use the CUDA build of MLX that `python3` can import.
# The copy stays beside the original, where MLX finds the headers that its kernels are compiled with.
mlx_libraries=$(python3 -c 'import mlx; print(mlx.__path__[0])')/lib
cp -u "$mlx_libraries/libmlx.so" "$mlx_libraries/libmlx_ort.so"
export LD_LIBRARY_PATH="$mlx_libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
# Without this, MLX's CUDA back end throws once it has seen many distinct graphs.
export MLX_ENABLE_CACHE_THRASHING_CHECK=0
