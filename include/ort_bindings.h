// What bindgen reads of ONNX Runtime. This header includes the plugin provider API.
#include "onnxruntime_c_api.h"
