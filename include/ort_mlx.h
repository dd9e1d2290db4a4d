/* The functions that libort_mlx exports besides ONNX Runtime's plugin interface. Any thread may call them.
 * Those that return an int return 0 on success. Sizes are in bytes. */
#ifndef ORT_MLX_H
#define ORT_MLX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ORT_MLX_DEFAULT SIZE_MAX

typedef struct OrtMlxProcessMemory {
  size_t budget;
  size_t reserve;  /* the part of the budget that is left to the application */
  size_t active;   /* MLX's count of what arrays hold */
  size_t spare;    /* MLX's count of freed buffers that it keeps for reuse */
  size_t sessions; /* how many are live, whatever the capacity */
} OrtMlxProcessMemory;

typedef struct OrtMlxSessionMemory {
  uint64_t id; /* rises in order of creation */
  size_t weights;
  size_t cache;        /* decoders' caches, and outputs that callers hold */
  size_t working_peak; /* the most that one evaluation has needed besides those two */
  size_t spilled;      /* weights that are in a file and not in memory */
  char model[1024];    /* its path, or else its graph's name */
} OrtMlxSessionMemory;

/* Fills `process`, and up to `capacity` sessions, oldest first. `sessions` may be null if that is 0. */
int ort_mlx_memory(OrtMlxProcessMemory* process, OrtMlxSessionMemory* sessions, size_t capacity);

/* Either may be ORT_MLX_DEFAULT: the device's recommended working set, and a tenth of the budget. */
int ort_mlx_set_memory_budget(size_t budget, size_t reserve);

/* Gives back all that idle sessions hold. Their weights return on their next run. */
int ort_mlx_release_memory(void);

/* Why this thread's latest call of those three failed. It is valid until the thread's next such call. */
const char* ort_mlx_error_message(void);

/* Writes what device=auto runs on, or else the error, cut to fit. */
int ort_mlx_describe_device(char* text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
