// sum = x + skip, and its RMS norm. One threadgroup for each row, and four neighbours to a thread at a time.
using namespace ort_mlx;
threadgroup float partial_sums[SIMDGROUPS];

const int width = gain_shape[0];
const uint row = threadgroup_position_in_grid.x * uint(width);
const int own = 4 * int(thread_index_in_threadgroup);
float four[4], gains[4], squares = 0.0f;

for (int at = own; at < width; at += 4 * THREADS) {
  add_up_to_four(x + row + at, skip + row + at, four, width - at);
  store_up_to_four(sum + row + at, four, width - at);
#pragma unroll
  for (int i = 0; i < 4; ++i) squares += four[i] * four[i];
}

squares = metal::simd_sum(squares);
if (thread_index_in_simdgroup == 0) partial_sums[simdgroup_index_in_threadgroup] = squares;
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
squares = 0.0f;
#pragma unroll
for (int i = 0; i < SIMDGROUPS; ++i) squares += partial_sums[i];
const float factor = 1.0f / metal::sqrt(squares / float(width) + epsilon[0]);

for (int at = own; at < width; at += 4 * THREADS) {
  add_up_to_four(x + row + at, skip + row + at, four, width - at);
  load_up_to_four(gain + at, gains, width - at);
#pragma unroll
  for (int i = 0; i < 4; ++i) four[i] *= factor * gains[i];
  store_up_to_four(y + row + at, four, width - at);
}
