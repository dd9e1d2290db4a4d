// mlx-c differentiates only whole functions, and Metal does not fuse attention inside one. These calls reach each
// primitive's own rule. Each `Arrays` pointer is the `ctx` of an mlx_vector_array.
#include <memory>

#include "graph_walk.h"
#include "mlx/c/error.h"

namespace ort_mlx {

using Maker = std::shared_ptr<mlx::core::Primitive>;

extern "C" std::uintptr_t ort_mlx_array_id(const mlx::core::array* it) noexcept { return it->id(); }

// Null for a leaf. The result outlives the array's evaluation, which drops its primitive.
extern "C" Maker* ort_mlx_maker_of(const mlx::core::array* it, const char** name, Arrays* inputs,
                                   Arrays* outputs) noexcept {
  if (is_leaf(*it)) return nullptr;
  *name = it->primitive().name();
  *inputs = it->inputs();
  *outputs = it->outputs();
  return new Maker(it->primitive_ptr());
}

// Replaces the outputs by those of the same primitive on other inputs of the same shapes.
extern "C" int ort_mlx_maker_repeat(const Maker* maker, const Arrays* inputs, Arrays* outputs) noexcept try {
  std::vector<mlx::core::Shape> shapes;
  std::vector<mlx::core::Dtype> dtypes;
  for (const auto& it : *outputs) shapes.push_back(it.shape()), dtypes.push_back(it.dtype());
  *outputs = mlx::core::array::make_arrays(std::move(shapes), dtypes, *maker, *inputs);
  return 0;
} catch (const std::exception& error) {
  mlx_error(error.what());
  return 1;
}

// Replaces the gradients by the outputs with those by the `count` wanted inputs.
extern "C" int ort_mlx_maker_gradients(const Maker* maker, const Arrays* inputs, const Arrays* outputs,
                                       const int* wanted, size_t count, Arrays* slopes) noexcept try {
  *slopes = (*maker)->vjp(*inputs, *slopes, {wanted, wanted + count}, *outputs);
  return 0;
} catch (const std::exception& error) {
  mlx_error(error.what());
  return 1;
}

extern "C" void ort_mlx_maker_free(Maker* maker) noexcept { delete maker; }

}  // namespace ort_mlx
