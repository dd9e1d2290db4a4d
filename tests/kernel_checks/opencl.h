// C++ for OpenCL has Metal's four address spaces under other names, and can be made to refuse `double`.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define threadgroup __local
#define constant __constant
#define thread __private
#define INFINITY __builtin_inff()

typedef unsigned int uint, uint32_t;
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef half float16_t, bfloat16_t;

#include "metal_types.h"
