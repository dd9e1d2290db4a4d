// Comes before every kernel. `threadgroup` may only declare memory, since the emulations read it as a storage
// class: a function takes such memory through a template parameter.

namespace ort_mlx {

constant constexpr int LANES = 32;
// A kernel without a GROUP of its own runs in threadgroups of this many SIMD groups.
constant constexpr int SIMDGROUPS = 4;
constant constexpr int THREADS = LANES * SIMDGROUPS;

// Of a strided array of rank 3.
template <typename Pointer, typename Steps>
inline float element_of(Pointer data, Steps steps, uint i, uint j, uint k) {
  return float(data[long(i) * long(steps[0]) + long(j) * long(steps[1]) + long(k) * long(steps[2])]);
}

// Over each COUNT neighbouring lanes, a power of two.
template <int COUNT>
inline float sum_of_neighbours(float value) {
#pragma unroll
  for (int bit = 1; bit < COUNT; bit *= 2) value += metal::simd_shuffle_xor(value, bit);
  return value;
}

// Packed vectors need only their elements' alignment, which is all that a view of an array has.
template <typename T, typename A>
inline void load_four(const device T* from, thread A* to) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = A(from[i]);
}

template <typename T, typename A>
inline void store_four(device T* to, thread A* from) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = T(from[i]);
}

inline void load_four(const device float* from, thread float* to) {
  packed_float4 four = *(const device packed_float4*)from;
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = four[i];
}

inline void load_four(const device int8_t* from, thread float* to) {
  packed_char4 four = *(const device packed_char4*)from;
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = float(four[i]);
}

inline void store_four(device float* to, thread float* from) {
  *(device packed_float4*)to = packed_float4(from[0], from[1], from[2], from[3]);
}

inline void store_four(device int8_t* to, thread float* from) {
  *(device packed_char4*)to =
      packed_char4(int8_t(from[0]), int8_t(from[1]), int8_t(from[2]), int8_t(from[3]));
}

// As above, where only the first `count` exist. The others read as 0.
template <typename T, typename A>
inline void load_up_to_four(const device T* from, thread A* to, int count) {
  if (count >= 4) {
    load_four(from, to);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = i < count ? A(from[i]) : A(0);
  }
}

template <typename T, typename A>
inline void store_up_to_four(device T* to, thread A* from, int count) {
  if (count >= 4) {
    store_four(to, from);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) to[i] = T(from[i]);
    }
  }
}

// Four sums, rounded to T, that lie a threadgroup apart from `at` on. Past the width they are 0.
template <typename T, int GROUP, typename L, typename R>
inline void add_four_spaced(const device L* left, const device R* right, thread float* to, int at, int width) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int place = at + i * GROUP;
    to[i] = place < width ? float(T(float(left[place]) + float(right[place]))) : 0.0f;
  }
}

}  // namespace ort_mlx
