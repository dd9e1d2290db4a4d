// Makes MLX's CUDA back end compile only the kernels that it launches. MLX compiles about forty variants of each
// fused kernel and launches one or two, so this makes a cold test run about ten times faster. Preload it as
// docs/building.md shows. LAZY_KERNELS names its cache folder, which processes can share.
//
// MLX is handed placeholders for its modules and kernels, and each is replaced when the driver is first asked to use it.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <sstream>
#include <string>
#include <unordered_set>
#include <vector>

#define TEXT(name) #name
#define REAL(library, name) reinterpret_cast<decltype(&name)>(dlsym(dlopen(library, RTLD_NOW), TEXT(name)))
#define NVRTC(name) REAL("libnvrtc.so.13", name)
#define DRIVER(name) ([] { static const auto real = REAL("libcuda.so.1", name); return real; }())

namespace {

constexpr char kMark[8] = "lazymod";

struct Program {
  std::string source;
  // MLX's headers are static text.
  std::vector<const char*> headers, header_names;
  std::vector<std::string> options;
};

struct Image {
  char mark[sizeof kMark];
  Program* program;
};

struct Kernel {
  Program* program;
  std::string name;
  CUfunction compiled = nullptr;
};

// Never freed, since MLX uses kernels until the process ends.
struct Placeholders {
  std::mutex lock;
  std::unordered_set<const void*> all;
}& placeholders = *new Placeholders;

template <class T>
T* add(T value) {
  std::lock_guard guard(placeholders.lock);
  T* it = new T(std::move(value));
  placeholders.all.insert(it);
  return it;
}

template <class T>
T* ours(const void* handle) {
  std::lock_guard guard(placeholders.lock);
  return placeholders.all.count(handle) ? static_cast<T*>(const_cast<void*>(handle)) : nullptr;
}

// The kernel's mangled name, a NUL and its machine code; or nothing.
std::string compile(const Program& program, const std::string& name) {
  std::vector<const char*> options;
  // CuTe's headers are too large to precompile.
  if (program.source.find("cute") == std::string::npos) options = {"-pch", "--pch-messages=false"};
  for (const auto& it : program.options) options.push_back(it.c_str());
  nvrtcProgram real;
  NVRTC(nvrtcCreateProgram)(&real, program.source.c_str(), "kernel.cu", program.headers.size(),
                            program.headers.data(), program.header_names.data());
  NVRTC(nvrtcAddNameExpression)(real, name.c_str());
  const bool compiled = NVRTC(nvrtcCompileProgram)(real, options.size(), options.data()) == NVRTC_SUCCESS;
  size_t size;
  (compiled ? NVRTC(nvrtcGetCUBINSize) : NVRTC(nvrtcGetProgramLogSize))(real, &size);
  std::string bytes(size, '\0'), result;
  (compiled ? NVRTC(nvrtcGetCUBIN) : NVRTC(nvrtcGetProgramLog))(real, bytes.data());
  if (const char* mangled; compiled && NVRTC(nvrtcGetLoweredName)(real, name.c_str(), &mangled) == NVRTC_SUCCESS) {
    result = mangled + ('\0' + bytes);
  } else {
    std::cerr << name << " does not compile:\n" << bytes << std::endl;
  }
  NVRTC(nvrtcDestroyProgram)(&real);
  return result;
}

std::string compile_once(const Program& program, const std::string& name) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char it : program.source + name) hash = (hash ^ it) * 0x100000001b3;
  char key[17];
  snprintf(key, sizeof key, "%016lx", hash);
  const std::string path = std::filesystem::path(getenv("LAZY_KERNELS")) / key;

  // Another process may be compiling it.
  const int turn = open((path + ".lock").c_str(), O_CREAT | O_CLOEXEC, 0644);
  flock(turn, LOCK_EX);
  std::string result = (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  if (result.empty() && !(result = compile(program, name)).empty()) {
    std::ofstream(path + ".new") << result;
    std::filesystem::rename(path + ".new", path);
  }
  close(turn);
  return result;
}

// Null if it does not compile, which the driver then refuses.
CUfunction resolve(CUfunction function) {
  Kernel* kernel = ours<Kernel>(function);
  if (!kernel) return function;
  if (!kernel->compiled) {
    const std::string code = compile_once(*kernel->program, kernel->name);
    CUmodule module;
    if (!code.empty() &&
        DRIVER(cuModuleLoadDataEx)(&module, &code[code.find('\0') + 1], 0, nullptr, nullptr) == CUDA_SUCCESS) {
      DRIVER(cuModuleGetFunction)(&kernel->compiled, module, code.c_str());
    }
  }
  return kernel->compiled;
}

// MLX must not store placeholders, and it does without a cache whose folder it cannot make.
[[gnu::constructor]] void turn_off_mlx_cache() { setenv("MLX_PTX_CACHE_DIR", "/dev/null/none", 1); }

}  // namespace

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* file, int count,
                               const char* const* headers, const char* const* names) {
  if (count == 0 || strncmp(names[0], "mlx/", 4) != 0) {
    return NVRTC(nvrtcCreateProgram)(program, source, file, count, headers, names);
  }
  *program = reinterpret_cast<nvrtcProgram>(add(Program{source, {headers, headers + count}, {names, names + count}}));
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcAddNameExpression(nvrtcProgram program, const char* name) {
  return ours<Program>(program) ? NVRTC_SUCCESS : NVRTC(nvrtcAddNameExpression)(program, name);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  if (!ours<Program>(program)) return NVRTC(nvrtcCompileProgram)(program, count, options);
  ours<Program>(program)->options = {options, options + count};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char* name, const char** lowered) {
  if (!ours<Program>(program)) return NVRTC(nvrtcGetLoweredName)(program, name, lowered);
  *lowered = name;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  if (!ours<Program>(program)) return NVRTC(nvrtcGetCUBINSize)(program, size);
  *size = sizeof(Image);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* bytes) {
  Image image = {{}, ours<Program>(program)};
  if (!image.program) return NVRTC(nvrtcGetCUBIN)(program, bytes);
  memcpy(image.mark, kMark, sizeof kMark);
  memcpy(bytes, &image, sizeof image);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  return ours<Program>(*program) ? NVRTC_SUCCESS : NVRTC(nvrtcDestroyProgram)(program);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* bytes, unsigned count, CUjit_option* options,
                            void** values) {
  if (memcmp(bytes, kMark, sizeof kMark) != 0) return DRIVER(cuModuleLoadDataEx)(module, bytes, count, options, values);
  *module = reinterpret_cast<CUmodule>(static_cast<const Image*>(bytes)->program);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  return ours<Program>(module) ? CUDA_SUCCESS : DRIVER(cuModuleUnload)(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (!ours<Program>(module)) return DRIVER(cuModuleGetFunction)(function, module, name);
  *function = reinterpret_cast<CUfunction>(add(Kernel{ours<Program>(module), name}));
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return DRIVER(cuFuncSetAttribute)(resolve(function), attribute, value);
}

CUresult cuOccupancyMaxPotentialBlockSize(int* grid, int* block, CUfunction function, CUoccupancyB2DSize shared_for,
                                          size_t shared, int limit) {
  return DRIVER(cuOccupancyMaxPotentialBlockSize)(grid, block, resolve(function), shared_for, shared, limit);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return DRIVER(cuLaunchKernelEx)(config, resolve(function), arguments, extra);
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* given) {
  CUDA_KERNEL_NODE_PARAMS launch = *given;
  launch.func = resolve(launch.func);
  return DRIVER(cuGraphAddKernelNode)(node, graph, before, count, &launch);
}
