// mlx-c cannot look inside a lazy graph.
#include <unordered_set>
#include <vector>

#include "mlx/array.h"
#include "mlx/primitives.h"

using mlx::core::array;

// Calls `visit` with the name of each primitive that evaluating `outputs`, the `ctx` of an
// mlx_vector_array, would run. Returns false if it ran out of memory.
extern "C" bool ort_mlx_visit_primitives(const void* outputs, void (*visit)(void*, const char*),
                                         void* payload) noexcept try {
  auto open = *static_cast<const std::vector<array>*>(outputs);
  std::unordered_set<std::uintptr_t> seen;
  while (!open.empty()) {
    const array next = std::move(open.back());
    open.pop_back();
    if (next.status() != array::unscheduled || !seen.insert(next.id()).second) continue;
    for (const array& sibling : next.siblings()) seen.insert(sibling.id());
    visit(payload, next.primitive().name());
    open.insert(open.end(), next.inputs().begin(), next.inputs().end());
  }
  return true;
} catch (...) {
  return false;
}
