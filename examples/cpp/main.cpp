// Runs a model on MLX alone, with ones in its float input, and prints the start of its first output.

#include <onnxruntime_cxx_api.h>
#include <ort_mlx.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

static void run(const char* model) {
  Ort::Env env;
  env.RegisterExecutionProviderLibrary("MLXExecutionProvider", ORT_MLX_LIBRARY);
  std::vector<Ort::ConstEpDevice> devices;
  for (const auto& device : env.GetEpDevices()) {
    if (device.EpName() == std::string("MLXExecutionProvider")) devices.push_back(device);
  }
  Ort::SessionOptions options;
  options.AppendExecutionProvider_V2(env, devices, std::unordered_map<std::string, std::string>{{"device", "auto"}});
  options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
  Ort::Session session(env, model, options);

  std::vector<int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::replace(shape.begin(), shape.end(), int64_t{-1}, int64_t{1});
  Ort::Value input = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::fill_n(input.GetTensorMutableData<float>(), input.GetTensorTypeAndShapeInfo().GetElementCount(), 1.0f);
  const std::string input_name = session.GetInputNames().at(0), output_name = session.GetOutputNames().at(0);
  const char *inputs[] = {input_name.c_str()}, *outputs[] = {output_name.c_str()};
  const auto results = session.Run(Ort::RunOptions(), inputs, &input, 1, outputs, 1);

  const size_t count = std::min<size_t>(results[0].GetTensorTypeAndShapeInfo().GetElementCount(), 8);
  for (size_t i = 0; i < count; ++i) std::cout << results[0].GetTensorData<float>()[i] << ' ';
  OrtMlxProcessMemory process;
  OrtMlxSessionMemory memory;
  if (ort_mlx_memory(&process, &memory, 1) != 0) throw std::runtime_error(ort_mlx_error_message());
  std::cout << "\nweights on MLX: " << memory.weights << " bytes\n";
}

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: run_on_mlx MODEL.onnx\n";
    return 2;
  }
  try {
    run(arguments[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
