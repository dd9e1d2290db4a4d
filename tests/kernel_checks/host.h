// The kernels' view of the host. Threadgroup memory is all the static memory that a kernel's library has.

#include <stdint.h>

#define device
#define constant
#define thread
#define threadgroup static
#define INFINITY __builtin_inff()

typedef unsigned int uint;
typedef _Float16 float16_t;

// As in Metal, a float becomes one only by a cast.
struct bfloat16_t {
  uint16_t bits;
  explicit bfloat16_t(float value) {
    const uint32_t all = __builtin_bit_cast(uint32_t, value);
    bits = value == value ? (all + 0x7fff + (all >> 16 & 1)) >> 16 : 0x7fc0;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

#include "metal_types.h"
