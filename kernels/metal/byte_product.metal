// (a - a_zero) @ (b - b_zero), exactly. A threadgroup makes ROWS rows of 32 columns. A thread has four of the
// columns and every sixteenth term.
using namespace ort_mlx;
constexpr int QUADS = 8, SLICES = THREADS / QUADS;
// A float holds any sum of this many products of bytes.
constexpr int EXACT_TERMS = 256;
threadgroup int parts[SIMDGROUPS * ROWS * LANES];
const int rows = a_shape[0], terms = b_shape[0], columns = b_shape[1], strips = (columns + LANES - 1) / LANES;
const int first_row = threadgroup_position_in_grid.x / strips * ROWS;
const int first_column = threadgroup_position_in_grid.x % strips * LANES;
const int worker = thread_index_in_threadgroup, column = first_column + worker % QUADS * 4;

const float left_zero = float(a_zero[0]);
float right_zero[4];
#pragma unroll
for (int i = 0; i < 4; ++i) right_zero[i] = float(b_zero[BY_COLUMN && column + i < columns ? column + i : 0]);

int totals[ROWS][4] = {};
for (int start = 0; start < terms; start += SLICES * EXACT_TERMS) {
  const int end = terms - start < SLICES * EXACT_TERMS ? terms : start + SLICES * EXACT_TERMS;
  float sums[ROWS][4] = {};
#pragma unroll 4
  for (int term = start + worker / QUADS; term < end; term += SLICES) {
    float right[4];
    load_up_to_four(b + term * columns + column, right, columns - column);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float left = float(a[(first_row + row < rows ? first_row + row : 0) * terms + term]) - left_zero;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[row][i] += left * (right[i] - right_zero[i]);
    }
  }
#pragma unroll
  for (int at = 0; at < 4 * ROWS; ++at) totals[at / 4][at % 4] += int(sums[at / 4][at % 4]);
}

#pragma unroll
for (int at = 0; at < 4 * ROWS; ++at) {
  int total = totals[at / 4][at % 4];
  total += metal::simd_shuffle_xor(total, QUADS);
  total += metal::simd_shuffle_xor(total, 2 * QUADS);
  const int place = (simdgroup_index_in_threadgroup * ROWS + at / 4) * LANES + worker % QUADS * 4 + at % 4;
  if (thread_index_in_simdgroup < QUADS) parts[place] = total;
}
threadgroup_barrier(metal::mem_flags::mem_threadgroup);
for (int at = worker; at < ROWS * LANES; at += THREADS) {
  int total = 0;
  for (int i = 0; i < SIMDGROUPS; ++i) total += parts[i * ROWS * LANES + at];
  const int row = first_row + at / LANES, place = first_column + at % LANES;
  if (row < rows && place < columns) y[row * columns + place] = total;
}
