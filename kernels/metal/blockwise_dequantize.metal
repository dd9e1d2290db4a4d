// One SIMD group for each block of 256. Each lane holds four neighbours from each half of it.
using namespace ort_mlx;
const uint block = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
const uint size = uint(sizes[0]);
if (block * 256 >= size) return;

const uint first = block * 256 + 4 * thread_index_in_simdgroup;
const int left = int(size - first);
const float scale = float(scales[block]);
float values[8];
load_up_to_four(q + first, values, left);
load_up_to_four(q + first + 128, values + 4, left - 128);
#pragma unroll
for (int i = 0; i < 8; ++i) values[i] *= scale;
store_up_to_four(y + first, values, left);
store_up_to_four(y + first + 128, values + 4, left - 128);
