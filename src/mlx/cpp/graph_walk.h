// mlx-c cannot look inside a lazy graph.
#pragma once

#include <unordered_set>
#include <utility>
#include <vector>

#include "mlx/array.h"
#include "mlx/primitives.h"

namespace ort_mlx {

using Arrays = std::vector<mlx::core::array>;

inline bool is_leaf(const mlx::core::array& it) {
  return !it.has_primitive() || it.status() != mlx::core::array::unscheduled;
}

// The leaves and one result of each primitive that `outputs` need, each after its inputs.
inline Arrays in_order(const Arrays& outputs) {
  Arrays order;
  std::unordered_set<std::uintptr_t> seen;
  std::vector<std::pair<mlx::core::array, size_t>> path;
  const auto enter = [&](const mlx::core::array& it) {
    if (!seen.insert(it.id()).second) return;
    if (is_leaf(it)) return order.push_back(it);
    for (const auto& sibling : it.siblings()) seen.insert(sibling.id());
    path.emplace_back(it, 0);
  };
  for (const auto& output : outputs) {
    for (enter(output); !path.empty();) {
      auto& [last, next] = path.back();
      if (next < last.inputs().size()) {
        enter(last.inputs()[next++]);
      } else {
        order.push_back(std::move(last));
        path.pop_back();
      }
    }
  }
  return order;
}

}  // namespace ort_mlx
