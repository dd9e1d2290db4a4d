#include "graph_walk.h"
#include "mlx/c/error.h"

// Calls `visit` with the name of each primitive that evaluating `outputs`, the `ctx` of an
// mlx_vector_array, would run.
extern "C" int ort_mlx_visit_primitives(const ort_mlx::Arrays* outputs, void (*visit)(void*, const char*),
                                        void* payload) noexcept try {
  for (const auto& it : ort_mlx::in_order(*outputs)) {
    if (!ort_mlx::is_leaf(it)) visit(payload, it.primitive().name());
  }
  return 0;
} catch (const std::exception& error) {
  mlx_error(error.what());
  return 1;
}
