// The layer or RMS norm of x + skip, as `y`, and the sum or the norm again, as `carried`. The gain, the shift and
// `carried` are of type T. One threadgroup of GROUP threads for each row. A thread has four elements in flight,
// a whole group apart, so that neighbouring threads read and write neighbouring elements of any type.
using namespace ort_mlx;
threadgroup float partial_sums[GROUP / LANES], partial_squares[GROUP / LANES];

const int width = gain_shape[0];
const uint row = threadgroup_position_in_grid.x * uint(width);
const int own = int(thread_index_in_threadgroup);
float four[4], mean = 0.0f, squares = 0.0f;

if (CENTRED) {
  for (int at = own; at < width; at += 4 * GROUP) {
    add_four_spaced<T, GROUP>(x + row, skip + row, four, at, width);
    mean += (four[0] + four[1]) + (four[2] + four[3]);
  }
  mean = metal::simd_sum(mean);
  if (thread_index_in_simdgroup == 0) partial_sums[simdgroup_index_in_threadgroup] = mean;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  mean = 0.0f;
#pragma unroll
  for (int i = 0; i < GROUP / LANES; ++i) mean += partial_sums[i];
  mean /= float(width);
}

// A short row is still in `four`.
const bool reads_again = width > 4 * GROUP;
for (int at = own; at < width; at += 4 * GROUP) {
  if (reads_again || !CENTRED) add_four_spaced<T, GROUP>(x + row, skip + row, four, at, width);
#pragma unroll
  for (int i = 0; i < 4; ++i) squares += at + i * GROUP < width ? (four[i] - mean) * (four[i] - mean) : 0.0f;
}
squares = metal::simd_sum(squares);
if (thread_index_in_simdgroup == 0) partial_squares[simdgroup_index_in_threadgroup] = squares;
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
squares = 0.0f;
#pragma unroll
for (int i = 0; i < GROUP / LANES; ++i) squares += partial_squares[i];
const float factor = 1.0f / metal::sqrt(squares / float(width) + epsilon[0]);

for (int at = own; at < width; at += 4 * GROUP) {
  if (reads_again) add_four_spaced<T, GROUP>(x + row, skip + row, four, at, width);
  // All loads come before the stores, which the compiler must assume could change them.
  float normalized[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int place = at + i * GROUP < width ? at + i * GROUP : at;
    normalized[i] = (four[i] - mean) * factor * float(gain[place]);
    if (SHIFTED) normalized[i] += float(shift[place]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int place = at + i * GROUP;
    if (place < width) {
      carried[row + place] = T(CARRIES_SUM ? four[i] : normalized[i]);
      y[row + place] = RESULT(normalized[i]);
    }
  }
}
