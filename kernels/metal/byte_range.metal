// Each SIMD group writes how far its share of x reaches below 0, and how far above.
using namespace ort_mlx;
const uint size = sizes[0], shares = sizes[1];
const uint share = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
float below = 0, above = 0;
#pragma unroll 8
for (uint at = share * LANES + thread_index_in_simdgroup; at < size; at += shares * LANES) {
  below = metal::fmax(below, -x[at]);
  above = metal::fmax(above, x[at]);
}
below = metal::simd_max(below);
above = metal::simd_max(above);
if (thread_index_in_simdgroup == 0) reaches[share] = below, reaches[shares + share] = above;
