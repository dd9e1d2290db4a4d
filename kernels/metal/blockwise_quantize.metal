// One SIMD group for each block of 256. Each lane holds four neighbours from each half of it.
using namespace ort_mlx;
const float SMALLEST_NORMAL = 1.17549435e-38f, LEAST_SCALE = 5.9604645e-8f, GREATEST_SCALE = 65504.0f;
const uint block = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
const uint size = uint(sizes[0]);
if (block * 256 >= size) return;

const uint first = block * 256 + 4 * thread_index_in_simdgroup;
const int left = int(size - first);
float values[8];
load_up_to_four(x + first, values, left);
load_up_to_four(x + first + 128, values + 4, left - 128);

float peak = 0;
#pragma unroll
for (int i = 0; i < 8; ++i) {
  // False for NaN too.
  if (metal::fabs(values[i]) < INFINITY) peak = metal::fmax(peak, metal::fabs(values[i]));
}
peak = metal::simd_max(peak);
const float wanted = metal::fmin(metal::fmax(peak / 127.0f, LEAST_SCALE), GREATEST_SCALE);
const float16_t stored = float16_t(peak < SMALLEST_NORMAL ? 1.0f : wanted);
if (thread_index_in_simdgroup == 0) scales[block] = stored;

#pragma unroll
for (int i = 0; i < 8; ++i) {
  const float ratio = values[i] / float(stored);
  values[i] = ratio == ratio ? metal::round(metal::fmin(metal::fmax(ratio, -127.0f), 127.0f)) : 0.0f;
}
store_up_to_four(q + first, values, left);
store_up_to_four(q + first + 128, values + 4, left - 128);
