// What bindgen reads of mlx-c.
#include "mlx/c/mlx.h"
