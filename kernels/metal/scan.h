// A running sum along the middle axis of [outer, length, inner], which is cut into runs. With TOTALS a kernel
// writes only each run's sum. Otherwise it writes the running sums, starting each run from `before`.

namespace ort_mlx {

struct Scan {
  uint outer, length, inner, run, runs;
  bool reverse, exclusive;
};

inline Scan read_scan(const device int* sizes) {
  Scan scan = {uint(sizes[0]), uint(sizes[1]), uint(sizes[2]), uint(sizes[3]),
               uint(sizes[4]), sizes[5] != 0,  sizes[6] != 0};
  return scan;
}

inline uint end_of_run(Scan scan, uint begin) {
  return scan.length - begin < scan.run ? scan.length : begin + scan.run;
}

template <typename A>
inline A sum_of_lanes(A value) {
  return metal::simd_sum(value);
}

template <typename A>
inline A sum_of_earlier_lanes(A value) {
  return metal::simd_prefix_exclusive_sum(value);
}

// SIMD functions have no 64-bit forms. The low word goes in halves, so that its sums keep their carries.
inline uint64_t sum_of_lanes(uint64_t value) {
  uint64_t low = metal::simd_sum(uint(value) & 0xffffu);
  uint64_t middle = metal::simd_sum(uint(value) >> 16);
  uint64_t high = metal::simd_sum(uint(value >> 32));
  return low + (middle << 16) + (high << 32);
}

inline uint64_t sum_of_earlier_lanes(uint64_t value) {
  uint64_t low = metal::simd_prefix_exclusive_sum(uint(value) & 0xffffu);
  uint64_t middle = metal::simd_prefix_exclusive_sum(uint(value) >> 16);
  uint64_t high = metal::simd_prefix_exclusive_sum(uint(value >> 32));
  return low + (middle << 16) + (high << 32);
}

template <typename A>
inline void mirror_four(thread A* four) {
  A first = four[0], second = four[1];
  four[0] = four[3];
  four[1] = four[2];
  four[2] = second;
  four[3] = first;
}

// Replaces four values by their running sums after `sum`, and returns the last of those.
template <typename A>
inline A scan_four(thread A* four, A sum, bool exclusive) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    A next = sum + four[i];
    four[i] = exclusive ? sum : next;
    sum = next;
  }
  return sum;
}

}  // namespace ort_mlx
