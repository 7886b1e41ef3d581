// The one device, and its one context.
#include "api.h"
#include "capture.h"
#include "settings.h"

namespace {

int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return board().sm / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return board().sm % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return board().multiprocessors;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return board().megahertz * 1000;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
      return board().integrated;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return board().shared_kib * 1024;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return board().level2_kib * 1024;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return LANES;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    default:
      throw Fault{CUDA_ERROR_NOT_SUPPORTED,
                  "the driver lacks attribute " + std::to_string(attribute)};
  }
}

void require_primary(CUcontext context) {
  require(context == PRIMARY_CONTEXT, CUDA_ERROR_INVALID_CONTEXT, "there is no such context");
}

}  // namespace

CUresult cuInit(unsigned) {
  return answer([] {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    bool hidden = visible && !*visible;
    require(initialised || !hidden, CUDA_ERROR_NO_DEVICE, "");
    board();  // fails here, at the first call, if the environment does not describe one
    initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return answer(
      [&] { *version = number_setting("SOFTGPU_DRIVER_VERSION", board().driver_version); });
}

CUresult cuDeviceGetCount(int* count) {
  return after_init([&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return after_init([&] {
    require(index == 0, CUDA_ERROR_INVALID_DEVICE, "");
    *device = 0;
  });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return after_init([&] { snprintf(name, size, "Simulated %s", board().name.c_str()); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) {
  return after_init([&] {
    *uuid = {};
    board().name.copy(uuid->bytes, sizeof uuid->bytes);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return after_init([&] { *value = attribute_value(attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return after_init([&] { *context = PRIMARY_CONTEXT; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  return after_init([] {});
}

CUresult cuCtxDetach(CUcontext) {
  return after_init([] {});
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return after_init([&] {
    require_primary(context);
    context_stack.push_back(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return after_init([&] {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    if (context) {
      *context = context_stack.back();
    }
    context_stack.pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return after_init([&] {
    if (context) {
      require_primary(context);
    }
    if (!context_stack.empty()) {
      context_stack.pop_back();
    }
    if (context) {
      context_stack.push_back(context);
    }
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return after_init([&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return in_context([&] { *device = 0; });
}

CUresult cuCtxSynchronize() {
  return in_context([] {
    forbid_in_any_capture("the context is synchronised");
    run_all_streams();
  });
}
