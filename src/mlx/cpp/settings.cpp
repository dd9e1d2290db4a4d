// mlx-c cannot change MLX's settings.
#include "mlx/config.h"

// For the whole process, in place of the environment variable of that name.
extern "C" void ort_mlx_configure(const char* name, int value) noexcept { mlx::core::config::update(name, value); }
