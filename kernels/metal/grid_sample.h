// The neighbours of a position along one axis of an image.

namespace ort_mlx {

// As `Border` has them.
constant constexpr int ZEROS = 0, REFLECTED = 2;

inline float cubic_weight(float distance) {
  const float A = -0.75f;
  return distance <= 1 ? ((A + 2) * distance - (A + 3)) * distance * distance + 1
                       : (((distance - 5) * distance + 8) * distance - 4) * A;
}

// `unit` runs from -1 to 1 over the axis. A neighbour that counts as zero gets the index -1.
template <int TAPS, int BORDER, bool CORNERS>
inline void find_taps(float unit, int length, thread int* indices, thread float* weights) {
  const float FAR_OUTSIDE = 1 << 30;
  // `fma` keeps the product from being fused with the difference, which would move the ties of `nearest`.
  const float position = CORNERS ? metal::fma((unit + 1) * 0.5f, float(length - 1), 0.0f)
                                 : (metal::fma(unit + 1, float(length), 0.0f) - 1) * 0.5f;
  const float low = TAPS == 1 ? metal::rint(position) : metal::floor(position), fraction = position - low;
  const int first = int(metal::fmin(metal::fmax(low, -FAR_OUTSIDE), FAR_OUTSIDE)) - (TAPS == 4 ? 1 : 0);
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    weights[tap] = TAPS == 1   ? 1.0f
                   : TAPS == 2 ? (tap == 0 ? 1 - fraction : fraction)
                               : cubic_weight(metal::fabs(fraction - float(tap - 1)));
    int index = first + tap;
    if (BORDER == REFLECTED) {
      const int period = !CORNERS ? 2 * length : length > 1 ? 2 * length - 2 : 1;
      // Mirroring at the first pixel comes first, since Metal's remainder is undefined below 0.
      const int phase = (index < 0 ? -index - int(!CORNERS) : index) % period;
      index = phase < length ? phase : period - int(!CORNERS) - phase;
    }
    const int nearest = index < 0 ? 0 : index < length ? index : length - 1;
    indices[tap] = BORDER == ZEROS && index != nearest ? -1 : nearest;
  }
}

}  // namespace ort_mlx
