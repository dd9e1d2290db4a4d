// A threadgroup for each image and group of channels. It joins the results of `channel_moments`, and gives each
// channel its group's mean and one over its deviation.
using namespace ort_mlx;
threadgroup float totals[2 * SIMDGROUPS];
const uint pixels = sizes[1], channels = sizes[2], run = sizes[3], runs = sizes[4], width = sizes[5];
const uint first_channel = threadgroup_position_in_grid.x * width;
const uint start = first_channel / channels * runs * channels + first_channel % channels;

// The first round finds the mean, and the second the variance.
float found[2] = {};
#pragma unroll
for (int round = 0; round < 2; ++round) {
  float sum = 0;
  for (uint entry = thread_index_in_threadgroup; entry < runs * width; entry += THREADS) {
    const uint at = start + entry / width * channels + entry % width, left = pixels - entry / width * run;
    const float count = left < run ? left : run, distance = means[at] - found[0];
    sum += round == 0 ? count * distance : spreads[at] + count * distance * distance;
  }
  sum = metal::simd_sum(sum);
  if (thread_index_in_simdgroup == 0) totals[round * SIMDGROUPS + simdgroup_index_in_threadgroup] = sum;
  threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  sum = 0;
  for (int i = 0; i < SIMDGROUPS; ++i) sum += totals[round * SIMDGROUPS + i];
  found[round] = sum / (float(pixels) * width);
}
for (uint channel = thread_index_in_threadgroup; channel < width; channel += THREADS) {
  mean[first_channel + channel] = found[0];
  inverse[first_channel + channel] = 1.0f / metal::sqrt(found[1] + epsilon[0]);
}
