// What Metal's library declares and the kernels use, for the address-space check and the host run alike.

struct Position {
  uint x, y, z;
};

template <typename T>
struct Packed {
  T at[4];
  Packed(T a, T b, T c, T d) : at{a, b, c, d} {}
  T operator[](int i) const { return at[i]; }
};

typedef Packed<float> packed_float4;
typedef Packed<int8_t> packed_char4;

namespace metal {

enum class mem_flags { mem_threadgroup };

float exp(float), fabs(float), round(float), sqrt(float), fmax(float, float), fmin(float, float);
float rint(float), floor(float), fma(float, float, float);

namespace precise {
float exp(float), log(float), tanh(float);
}

// As in Metal, there are no 64-bit forms.
float simd_sum(float), simd_prefix_exclusive_sum(float), simd_max(float), simd_shuffle_xor(float, int);
int simd_shuffle_xor(int, int);
uint simd_sum(uint), simd_prefix_exclusive_sum(uint);

struct simdgroup_float8x8 {
  float own[2];
  float* thread_elements() { return own; }
};

template <typename T, int COLUMNS, int ROWS>
simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
  return {{value, value}};
}

void simdgroup_multiply_accumulate(thread simdgroup_float8x8& result, simdgroup_float8x8 a,
                                   simdgroup_float8x8 b, simdgroup_float8x8 sum);

}  // namespace metal

void threadgroup_barrier(metal::mem_flags);
