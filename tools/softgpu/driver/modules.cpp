// Modules, their functions, and the checks on a launch.
#include "api.h"
#include "capture.h"
#include "cubins.h"
#include "handles.h"
#include "settings.h"

namespace {

Handles<CUmodule, Module> modules("module", 256);
Handles<CUfunction, Module> functions("function", 0);

// Code for SM 8x also runs on a later 8x, but Orin is apart. From SM 90 on, Triton compiles for one
// SM alone.
bool runs_on_board(int sm) {
  constexpr int ORIN = 87;
  bool inherited = sm < board().sm && board().sm < 90 && sm != ORIN && board().sm != ORIN;
  return sm == board().sm || inherited;
}

void check_shape(const CUlaunchConfig& config, const Module& module) {
  bool has_blocks = config.gridDimX && config.gridDimY && config.gridDimZ;
  bool grid_fits =
      config.gridDimX < 1u << 31 && config.gridDimY < 1u << 16 && config.gridDimZ < 1u << 16;
  require(has_blocks && grid_fits, CUDA_ERROR_INVALID_VALUE, "the grid is empty or too large");
  bool is_one_row = config.blockDimY == 1 && config.blockDimZ == 1;
  require(is_one_row && int(config.blockDimX) == module.kernel.threads, CUDA_ERROR_INVALID_VALUE,
          "the block is not the kernel's");
  require(config.sharedMemBytes <= u32(module.allowed_shared_bytes), CUDA_ERROR_INVALID_VALUE,
          "more shared memory than the function was allowed");
}

bool asks_for_overlap(const CUlaunchConfig& config) {
  bool overlapped = false;
  for (unsigned at = 0; at < config.numAttrs; at++) {
    require(config.attrs[at].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            CUDA_ERROR_NOT_SUPPORTED, "the driver lacks this launch attribute");
    overlapped = config.attrs[at].value.programmaticStreamSerializationAllowed;
  }
  return overlapped;
}

std::vector<u64> read_arguments(const Kernel& kernel, void** parameters) {
  std::vector<u64> arguments(kernel.parameters.size());
  for (size_t at = 0; at < arguments.size(); at++) {
    require(parameters && parameters[at], CUDA_ERROR_INVALID_VALUE, "an argument is missing");
    memcpy(&arguments[at], parameters[at], kernel.parameters[at].bytes);
  }
  return arguments;
}

}  // namespace

Launch checked_launch(const CUlaunchConfig& config, CUfunction function, void** parameters,
                      void** extra) {
  require(!extra, CUDA_ERROR_NOT_SUPPORTED, "the driver takes no arguments through `extra`");
  std::shared_ptr<Module> module = functions.at(function);
  check_shape(config, *module);
  Grid grid{
      .kernel = &module->kernel,
      .size = {config.gridDimX, config.gridDimY, config.gridDimZ},
      .shared_bytes = config.sharedMemBytes,
      .overlapped = asks_for_overlap(config),
      .arguments = read_arguments(module->kernel, parameters),
  };
  Launch launch{module, std::move(grid)};
  for (u64 argument : launch.grid.arguments) {
    if (const Allocation* allocation = allocations.find(argument)) {
      launch.pointers.push_back(argument);
      launch.points_to_pinned |= allocation->pinned;
    }
  }
  return launch;
}

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return in_context([&] {
    forbid_unsafe_call("a module is loaded");
    const Kernel& kernel = kernel_of_cubin(image);
    require(runs_on_board(kernel.sm), CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for another SM");
    auto module = std::make_shared<Module>(Module{kernel});
    module->function = functions.add(module);
    *handle = modules.add(module);
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return in_context([&] {
    forbid_unsafe_call("a module is unloaded");
    run_all_streams();
    std::shared_ptr<Module> module = modules.remove(handle);
    functions.remove(module->function);
    module->loaded = false;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return in_context([&] {
    std::shared_ptr<Module> module = modules.at(handle);
    require(module->kernel.name == name, CUDA_ERROR_NOT_FOUND, "the module has no such function");
    *function = module->function;
  });
}

// The other attributes are hints.
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return in_context([&] {
    std::shared_ptr<Module> module = functions.at(function);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      return;
    }
    require(0 <= value && value <= board().shared_kib * 1024, CUDA_ERROR_INVALID_VALUE,
            "more shared memory than this GPU has");
    module->allowed_shared_bytes = value;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return in_context([&] {
    submit(find_stream(config->hStream), checked_launch(*config, function, parameters, extra));
  });
}

CUresult cuLaunchKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                        u32 block_y, u32 block_z, u32 shared_bytes, CUstream stream,
                        void** parameters, void** extra) {
  CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}
