// What mlx-c cannot do with an array's buffer.
#include <cstring>
#include <new>

#include "mlx/array.h"
#include "mlx/c/error.h"

// Replaces `it`, the `ctx` of an mlx_array, by an array of its type with a copy of `data`. MLX's own constructor
// writes to a null pointer when the CPU's memory has run out.
extern "C" int ort_mlx_copy_in(mlx::core::array* it, const int* dims, int rank, const void* data,
                               size_t bytes) noexcept try {
  if (!it) throw std::bad_alloc();
  auto memory = mlx::core::allocator::malloc(bytes);
  if (!memory.buffer().ptr()) throw std::bad_alloc();
  *it = mlx::core::array(std::move(memory), mlx::core::Shape(dims, dims + rank), it->dtype());
  std::memcpy(it->data<char>(), data, bytes);
  return 0;
} catch (const std::exception& error) {
  mlx_error(error.what());
  return 1;
}

// Whether no other array, graph or command refers to the buffer of `it`, the `ctx` of an mlx_array.
extern "C" bool ort_mlx_is_sole_holder(const mlx::core::array* it) noexcept {
  return it->is_donatable();
}

// mlx-c can only tell where an array lies by its data pointer, and on CUDA asking for that moves the data.
// `array` is the `ctx` of a non-empty mlx_array. The offset and the size are in bytes.
extern "C" const void* ort_mlx_buffer_of(const void* array, size_t* offset, size_t* size) noexcept {
  const auto& it = *static_cast<const mlx::core::array*>(array);
  *offset = it.offset();
  *size = it.data_shared_ptr() ? it.buffer_size() : 0;
  return it.data_shared_ptr().get();
}

// For tests: puts `data` in place of the buffer of `it`, as Metal does with memory that it can wrap. The CPU's
// allocator keeps a buffer's size in the word before it, which MLX reads only to choose between a view and a copy.
extern "C" void ort_mlx_lend_on_cpu(mlx::core::array* it, void* data, void (*end)()) noexcept {
  using namespace mlx::core::allocator;
  it->set_data(Data(Buffer(static_cast<size_t*>(data) - 1), [end](Buffer) { end(); }));
}
