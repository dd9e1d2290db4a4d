// A thread for each element of the result [images, planes, points, inner]. The channels are the planes, or else
// the inner axis. An image has a depth, a height and a width, of which the last AXES are sampled.
using namespace ort_mlx;
const uint size = sizes[0], planes = sizes[1], points = sizes[2], inner = sizes[3];
const int depth = sizes[4], height = sizes[5], width = sizes[6];
const uint at = threadgroup_position_in_grid.x * THREADS + thread_index_in_threadgroup;
if (at >= size) return;

const uint plane = at / inner / points, point = (plane / planes * points + at / inner % points) * AXES;
int indices[3][TAPS] = {};
float weights[3][TAPS] = {{1}, {1}, {1}};
#pragma unroll
for (int axis = 0; axis < AXES; ++axis) {
  find_taps<TAPS, BORDER, CORNERS>(float(grid[point + axis]), sizes[6 - axis], indices[axis], weights[axis]);
}

const uint first = plane * depth * height * width * inner + at % inner;
float sum = 0;
#pragma unroll
for (int k = 0; k < (AXES > 2 ? TAPS : 1); ++k) {
#pragma unroll
  for (int j = 0; j < (AXES > 1 ? TAPS : 1); ++j) {
#pragma unroll
    for (int i = 0; i < TAPS; ++i) {
      if ((indices[2][k] | indices[1][j] | indices[0][i]) < 0) continue;
      const uint pixel = (indices[2][k] * height + indices[1][j]) * width + indices[0][i];
      sum += float(x[first + pixel * inner]) * (weights[2][k] * weights[1][j] * weights[0][i]);
    }
  }
}
y[at] = T(sum);
