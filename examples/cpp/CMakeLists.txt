cmake_minimum_required(VERSION 3.18)
project(run_on_mlx LANGUAGES CXX)

# CMAKE_PREFIX_PATH names the bundle and an ONNX Runtime installation.
find_package(ort_mlx CONFIG REQUIRED)
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(run_on_mlx main.cpp)
target_compile_features(run_on_mlx PRIVATE cxx_std_17)
target_compile_definitions(run_on_mlx PRIVATE ORT_MLX_LIBRARY="${ort_mlx_LIBRARY}")
target_include_directories(run_on_mlx PRIVATE "${ORT_INCLUDE}")
target_link_libraries(run_on_mlx PRIVATE "${ORT_LIBRARY}" ort_mlx::ort_mlx)
