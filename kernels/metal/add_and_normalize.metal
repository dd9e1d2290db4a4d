// The layer or RMS norm of x + skip, as `y`, and the sum or the norm again, as `carried`. The gain, the shift and
// `carried` are of type T. One threadgroup for each row, and four neighbours to a thread at a time.
using namespace ort_mlx;
threadgroup float partial_sums[SIMDGROUPS], partial_squares[SIMDGROUPS];

const int width = gain_shape[0];
const uint row = threadgroup_position_in_grid.x * uint(width);
const int own = 4 * int(thread_index_in_threadgroup);
float four[4], weights[4], mean = 0.0f, squares = 0.0f;

if (CENTRED) {
  for (int at = own; at < width; at += 4 * THREADS) {
    add_up_to_four<T>(x + row + at, skip + row + at, four, width - at);
    mean += (four[0] + four[1]) + (four[2] + four[3]);
  }
  mean = metal::simd_sum(mean);
  if (thread_index_in_simdgroup == 0) partial_sums[simdgroup_index_in_threadgroup] = mean;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  mean = 0.0f;
#pragma unroll
  for (int i = 0; i < SIMDGROUPS; ++i) mean += partial_sums[i];
  mean /= float(width);
}

for (int at = own; at < width; at += 4 * THREADS) {
  add_up_to_four<T>(x + row + at, skip + row + at, four, width - at);
  if (CARRIES_SUM) store_up_to_four(carried + row + at, four, width - at);
#pragma unroll
  for (int i = 0; i < 4; ++i) squares += at + i < width ? (four[i] - mean) * (four[i] - mean) : 0.0f;
}
squares = metal::simd_sum(squares);
if (thread_index_in_simdgroup == 0) partial_squares[simdgroup_index_in_threadgroup] = squares;
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
squares = 0.0f;
#pragma unroll
for (int i = 0; i < SIMDGROUPS; ++i) squares += partial_squares[i];
const float factor = 1.0f / metal::sqrt(squares / float(width) + epsilon[0]);

for (int at = own; at < width; at += 4 * THREADS) {
  add_up_to_four<T>(x + row + at, skip + row + at, four, width - at);
  load_up_to_four(gain + at, weights, width - at);
#pragma unroll
  for (int i = 0; i < 4; ++i) four[i] = (four[i] - mean) * factor * weights[i];
  if (SHIFTED) {
    load_up_to_four(shift + at, weights, width - at);
#pragma unroll
    for (int i = 0; i < 4; ++i) four[i] += weights[i];
  }
  if (!CARRIES_SUM) store_up_to_four(carried + row + at, four, width - at);
  store_up_to_four(y + row + at, four, width - at);
}
