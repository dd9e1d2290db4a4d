// As much of Metal as kernels/metal uses, in CUDA, so that the same text runs on an NVIDIA GPU.

typedef unsigned int uint;
typedef __half float16_t;
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif

namespace metal {

constexpr uint ALL_LANES = 0xffffffffu;

enum class mem_flags { mem_threadgroup };

inline float exp(float x) { return ::expf(x); }
inline float fabs(float x) { return ::fabsf(x); }
inline float fmax(float a, float b) { return ::fmaxf(a, b); }
inline float fmin(float a, float b) { return ::fminf(a, b); }
inline float sqrt(float x) { return ::sqrtf(x); }
inline float round(float x) { return ::roundf(x); }
inline float rint(float x) { return ::rintf(x); }
inline float floor(float x) { return ::floorf(x); }
inline float fma(float a, float b, float c) { return ::fmaf(a, b, c); }

namespace precise {
inline float exp(float x) { return ::expf(x); }
inline float log(float x) { return ::logf(x); }
inline float tanh(float x) { return ::tanhf(x); }
}  // namespace precise

template <typename T>
T simd_shuffle_xor(T value, int bits) {
  return __shfl_xor_sync(ALL_LANES, value, bits);
}

template <typename T>
T simd_sum(T value) {
  for (int bit = 1; bit < 32; bit *= 2) value += simd_shuffle_xor(value, bit);
  return value;
}

inline float simd_max(float value) {
  for (int bit = 1; bit < 32; bit *= 2) value = fmax(value, simd_shuffle_xor(value, bit));
  return value;
}

template <typename T>
T simd_prefix_exclusive_sum(T value) {
  const uint lane = threadIdx.x % 32;
  for (uint distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane >= distance) value += earlier;
  }
  const T before = __shfl_up_sync(ALL_LANES, value, 1);
  return lane == 0 ? T(0) : before;
}

struct simdgroup_float8x8 {
  float own[2];
  float* thread_elements() { return own; }
};

template <typename T, int COLUMNS, int ROWS>
simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
  return {{value, value}};
}

// Apple's layout: a lane's bits 1, 2 and 4 give its row, and bits 0 and 3 its pair of columns.
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, simdgroup_float8x8 a,
                                          simdgroup_float8x8 b, simdgroup_float8x8 sum) {
  const int row_bits = threadIdx.x & 0b10110, column_bits = threadIdx.x & 0b01001;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float left = __shfl_sync(ALL_LANES, a.own[k & 1], row_bits | (k & 4) << 1 | (k & 2) >> 1);
    const int holder = column_bits | (k & 4) << 2 | (k & 3) << 1;
    sum.own[0] += left * __shfl_sync(ALL_LANES, b.own[0], holder);
    sum.own[1] += left * __shfl_sync(ALL_LANES, b.own[1], holder);
  }
  result = sum;
}

// Moves in one instruction where its address allows.
template <typename T, typename Aligned>
struct Packed {
  T at[4];
  Packed(T a, T b, T c, T d) : at{a, b, c, d} {}
  Packed(const Packed& from) {
    if ((unsigned long long)&from % sizeof(Aligned) == 0) {
      const Aligned four = *(const Aligned*)&from;
      at[0] = four.x, at[1] = four.y, at[2] = four.z, at[3] = four.w;
    } else {
      for (int i = 0; i < 4; ++i) at[i] = from.at[i];
    }
  }
  void operator=(const Packed& from) {
    if ((unsigned long long)this % sizeof(Aligned) == 0) {
      *(Aligned*)this = Aligned{from.at[0], from.at[1], from.at[2], from.at[3]};
    } else {
      for (int i = 0; i < 4; ++i) at[i] = from.at[i];
    }
  }
  T operator[](int i) const { return at[i]; }
};

}  // namespace metal

typedef metal::Packed<float, float4> packed_float4;
typedef metal::Packed<signed char, char4> packed_char4;

inline void threadgroup_barrier(metal::mem_flags) { __syncthreads(); }

#define device
#define constant
#define thread
#define threadgroup __shared__
#define threadgroup_position_in_grid blockIdx
#define thread_index_in_threadgroup threadIdx.x
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)
