// Each SIMD group joins the results of `byte_range` for itself, and then quantizes its share of x.
using namespace ort_mlx;
const uint size = sizes[0], shares = sizes[1];
const uint share = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
float below = 0, above = 0;
for (uint at = thread_index_in_simdgroup; at < shares; at += LANES) {
  below = metal::fmax(below, reaches[at]);
  above = metal::fmax(above, reaches[shares + at]);
}
below = metal::simd_max(below);
const float range = metal::simd_max(above) + below, step = range > 0 ? range / 255.0f : 1.0f;
const float middle = metal::fmin(metal::rint(below / step), 255.0f);
if (share == 0 && thread_index_in_simdgroup == 0) scale[0] = step, zero[0] = uint8_t(middle);
#pragma unroll 8
for (uint at = share * LANES + thread_index_in_simdgroup; at < size; at += shares * LANES) {
  q[at] = uint8_t(metal::fmin(metal::fmax(metal::rint(x[at] / step) + middle, 0.0f), 255.0f));
}
