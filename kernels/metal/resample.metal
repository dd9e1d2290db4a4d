// A thread for each element of the result: a weighted sum along the middle axis of [outer, length, inner].
using namespace ort_mlx;
const uint size = sizes[0], length = sizes[1], places = sizes[2], inner = sizes[3], taps = sizes[4];
const uint at = threadgroup_position_in_grid.x * THREADS + thread_index_in_threadgroup;
if (at >= size) return;

const uint line = at / inner, first_tap = line % places * taps;
const device float* lane = x + line / places * length * inner + at % inner;
float sum = 0;
for (uint tap = first_tap; tap < first_tap + taps; ++tap) sum += lane[uint(sources[tap]) * inner] * weights[tap];
y[at] = sum;
