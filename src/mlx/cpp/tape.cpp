// A lazy graph, recorded so that it can be built again on other inputs. What does not depend on them is
// computed once. Each `Arrays` pointer is the `ctx` of an mlx_vector_array.
#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <unordered_map>

#include "graph_walk.h"
#include "mlx/c/error.h"
#include "mlx/transforms.h"

namespace ort_mlx {
namespace {

using mlx::core::array;
using Id = std::uintptr_t;

// Anything larger that comes from a leaf is made from weights, and keeping it would hold them twice.
constexpr size_t kSmallElements = 1024;
constexpr size_t kLargestKeptBytes = 1 << 20;

enum class Kind { FromShapes, FromWeights, Varying };

bool only_views(const array& it) {
  constexpr std::string_view kViews[] = {"Broadcast", "ExpandDims", "Slice", "Squeeze", "Transpose"};
  if (it.primitive().name() == std::string_view("Reshape")) {
    return it.inputs()[0].status() != array::unscheduled && it.inputs()[0].flags().row_contiguous;
  }
  return std::find(std::begin(kViews), std::end(kViews), it.primitive().name()) != std::end(kViews);
}

// Metal binds 31 buffers, and the widest form of a fused kernel needs three besides its operands. It would refuse
// more only while evaluating, and MLX's own limit on fusion miscounts.
void require_bindable(const array& it) {
  constexpr size_t kMostOperands = 28;
  if (!std::string_view(it.primitive().name()).starts_with("Compiled")) return;
  const auto is_pasted = [](const array& input) { return input.ndim() == 0 && input.status() == array::available; };
  const size_t pasted = std::count_if(it.inputs().begin(), it.inputs().end(), is_pasted);
  if (it.inputs().size() - pasted + it.outputs().size() > kMostOperands) {
    throw std::length_error("a fused kernel needs more buffers than Metal has");
  }
}

// What is too large to keep, within `allowance` bytes in all, counts as varying.
std::unordered_map<Id, Kind> classify(const Arrays& inputs, const Arrays& order, size_t allowance) {
  std::unordered_map<Id, Kind> kinds;
  for (const array& input : inputs) kinds[input.id()] = Kind::Varying;
  for (const array& it : order) {
    if (is_leaf(it)) {
      kinds.emplace(it.id(), it.size() > kSmallElements ? Kind::FromWeights : Kind::FromShapes);
      continue;
    }
    Kind kind = Kind::FromShapes;
    for (const array& input : it.inputs()) kind = std::max(kind, kinds.at(input.id()));
    if (kind != Kind::Varying && !only_views(it)) {
      size_t bytes = 0, elements = 0;
      for (const array& result : it.outputs()) bytes += result.nbytes(), elements += result.size();
      const bool kept = bytes <= std::min(allowance, kLargestKeptBytes) &&
                        (kind == Kind::FromShapes || elements <= kSmallElements);
      allowance -= kept ? bytes : 0;
      kind = kept ? kind : Kind::Varying;
    }
    for (const array& result : it.outputs()) kinds[result.id()] = kind;
  }
  return kinds;
}

}  // namespace

class Tape {
 public:
  Tape(const Arrays& inputs, const Arrays& outputs, size_t allowance) {
    const Arrays order = in_order(outputs);
    const auto kinds = classify(inputs, order, allowance);
    const auto is_step = [&](const array& it) { return !is_leaf(it) && kinds.at(it.id()) == Kind::Varying; };

    std::unordered_map<Id, uint32_t> places;
    const auto place = [&](const array& it) { return places.emplace(it.id(), places.size()).second; };
    const auto keep_if_constant = [&](const array& it) {
      if (kinds.at(it.id()) != Kind::Varying && place(it)) constants_.push_back(it);
    };
    std::for_each(inputs.begin(), inputs.end(), place);
    std::for_each(outputs.begin(), outputs.end(), keep_if_constant);
    for (const array& it : order) {
      if (is_step(it)) std::for_each(it.inputs().begin(), it.inputs().end(), keep_if_constant);
    }
    for (const array& it : order) {
      if (!is_step(it)) continue;
      require_bindable(it);
      Step& step = steps_.emplace_back();
      step.primitive = it.primitive_ptr();
      for (const array& input : it.inputs()) step.inputs.push_back(places.at(input.id()));
      for (const array& result : it.outputs()) {
        step.shapes.push_back(result.shape());
        step.dtypes.push_back(result.dtype());
        place(result);
      }
    }
    for (const array& output : outputs) outputs_.push_back(places.at(output.id()));
    values_ = places.size();
    compute_constants(order);
  }

  // Of the constants that it computed.
  size_t bytes() const { return bytes_; }

  // Of its own lists and primitives, in the host's memory.
  size_t graph_bytes() const {
    constexpr size_t kPrimitive = 96, kAllocation = 16;
    size_t bytes = steps_.capacity() * sizeof(Step);
    for (const Step& step : steps_) {
      bytes += kPrimitive + 4 * kAllocation + step.inputs.capacity() * sizeof(uint32_t) +
               step.shapes.capacity() * (sizeof(mlx::core::Shape) + sizeof(mlx::core::Dtype));
    }
    return bytes + constants_.size() * (sizeof(Step) + kPrimitive + 4 * kAllocation);
  }

  Arrays replay(const Arrays& inputs) const {
    Arrays values;
    values.reserve(values_);
    values.insert(values.end(), inputs.begin(), inputs.end());
    values.insert(values.end(), constants_.begin(), constants_.end());
    const auto pick = [&](const std::vector<uint32_t>& places) {
      Arrays picked;
      picked.reserve(places.size());
      for (uint32_t place : places) picked.push_back(values[place]);
      return picked;
    };
    for (const Step& step : steps_) {
      if (step.shapes.size() == 1) {
        values.emplace_back(step.shapes[0], step.dtypes[0], step.primitive, pick(step.inputs));
      } else {
        const Arrays results = array::make_arrays(step.shapes, step.dtypes, step.primitive, pick(step.inputs));
        values.insert(values.end(), results.begin(), results.end());
      }
    }
    return pick(outputs_);
  }

 private:
  struct Step {
    std::shared_ptr<mlx::core::Primitive> primitive;
    // Places among the values: the tape's inputs, its constants, and then each step's results.
    std::vector<uint32_t> inputs;
    std::vector<mlx::core::Shape> shapes;
    std::vector<mlx::core::Dtype> dtypes;
  };

  void compute_constants(const Arrays& order) {
    std::unordered_set<const void*> counted;
    for (const array& it : order) {
      if (is_leaf(it)) counted.insert(it.data_shared_ptr().get());
    }
    // The run that follows waits for them.
    mlx::core::async_eval(constants_);
    for (const array& it : constants_) {
      if (counted.insert(it.data_shared_ptr().get()).second) bytes_ += it.data_size() * it.itemsize();
    }
  }

  Arrays constants_;
  std::vector<Step> steps_;
  std::vector<uint32_t> outputs_;
  size_t values_ = 0, bytes_ = 0;
};

namespace {

template <class Work>
int guarded(Work work) noexcept try {
  work();
  return 0;
} catch (const std::exception& error) {
  mlx_error(error.what());
  return 1;
}

}  // namespace

// Replaces each array by one of its shape and type that has no data. Real ones could repeat each other, or be
// constants of the graph too.
extern "C" int ort_mlx_make_placeholders(Arrays* arrays) noexcept {
  return guarded([&] {
    for (array& it : *arrays) it = array(it.shape(), it.dtype(), nullptr, {});
  });
}

extern "C" int ort_mlx_tape_record(Tape** tape, size_t* bytes, const Arrays* placeholders, const Arrays* outputs,
                                   size_t allowance) noexcept {
  return guarded([&] {
    *tape = new Tape(*placeholders, *outputs, allowance);
    *bytes = (*tape)->bytes();
  });
}

// Replaces the inputs, which must have the placeholders' shapes and types, by the outputs.
extern "C" int ort_mlx_tape_replay(const Tape* tape, Arrays* arrays) noexcept {
  return guarded([&] { *arrays = tape->replay(*arrays); });
}

extern "C" size_t ort_mlx_tape_graph_bytes(const Tape* tape) noexcept { return tape->graph_bytes(); }

extern "C" void ort_mlx_tape_free(Tape* tape) noexcept { delete tape; }

}  // namespace ort_mlx
