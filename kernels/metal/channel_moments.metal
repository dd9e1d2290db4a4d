// A thread for each channel and run of pixels of [images, pixels, channels]. It writes their mean, and the sum of
// their squared distances from it.
using namespace ort_mlx;
const uint images = sizes[0], pixels = sizes[1], channels = sizes[2], run = sizes[3], runs = sizes[4];
const uint task = threadgroup_position_in_grid.x * THREADS + thread_index_in_threadgroup;
const uint image = task / channels / runs, first = task / channels % runs * run;
if (image >= images) return;

const uint count = pixels - first < run ? pixels - first : run;
const uint start = (image * pixels + first) * channels + task % channels;
// Measuring from the first value keeps a large mean from drowning the squares.
const float origin = float(x[start]);
float sum = 0, squares = 0;
#pragma unroll 8
for (uint i = 1; i < count; ++i) {
  const float distance = float(x[start + i * channels]) - origin;
  sum += distance;
  squares += distance * distance;
}
means[task] = origin + sum / count;
spreads[task] = squares - sum * (sum / count);
