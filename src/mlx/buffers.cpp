// mlx-c can only tell where an array lies by its data pointer, and on CUDA asking for that moves the data.
#include "mlx/array.h"

// `array` is the `ctx` of an evaluated, non-empty mlx_array. The offset and the size are in bytes.
extern "C" const void* ort_mlx_buffer_of(const void* array, size_t* offset, size_t* size) noexcept {
  const auto& it = *static_cast<const mlx::core::array*>(array);
  *offset = it.offset();
  *size = it.buffer_size();
  return it.data_shared_ptr().get();
}
