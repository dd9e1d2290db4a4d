// A thread for each channel and token. x is [batch, channels, tokens] in any layout, and y is [batch, tokens,
// channels]. The first token's thread also writes the channel's new state.
using namespace ort_mlx;
const uint channels = uint(x_shape[1]), tokens = uint(x_shape[2]);
const uint task = threadgroup_position_in_grid.x * THREADS + thread_index_in_threadgroup;
const uint channel = task % channels, token = task / channels % tokens, sequence = task / channels / tokens;
if (sequence >= uint(x_shape[0])) return;

constexpr uint KEPT = TAPS - 1;
float sum = BIASED ? element_of(bias, bias_strides, channel, 0, 0) : 0.0f;
#pragma unroll
for (uint tap = 0; tap <= KEPT; ++tap) {
  const uint at = token + tap;
  const float value = at < KEPT ? element_of(past, past_strides, sequence, channel, at)
                                : element_of(x, x_strides, sequence, channel, at - KEPT);
  sum += value * element_of(weights, weights_strides, channel, 0, tap);
}
y[task] = T(SWISH ? sum / (1.0f + metal::precise::exp(-sum)) : sum);

if (token > 0) return;
#pragma unroll
for (uint place = 0; place < KEPT; ++place) {
  const uint at = tokens + place;
  present[(sequence * channels + channel) * KEPT + place] =
      S(at < KEPT ? element_of(past, past_strides, sequence, channel, at)
                  : element_of(x, x_strides, sequence, channel, at - KEPT));
}
