// How cuda-bindings finds the functions, and the names of the errors.
#include <cuda.h>
#include <dlfcn.h>

#include <string>

// build.py writes it, from cuda.h. It gives null for a code that has no name.
extern "C" const char* softgpu_error_name(int code);

namespace {

struct SignatureChange {
  const char* name;
  int version;
  const char* symbol_before;
  const char* symbol_after;
};

// The functions of which callers still ask for two forms. Any other name means its newest form.
constexpr SignatureChange SIGNATURE_CHANGES[] = {
    {"cuCtxGetDevice", 13000, "cuCtxGetDevice", "cuCtxGetDevice_v2"},
    {"cuCtxSynchronize", 13000, "cuCtxSynchronize", "cuCtxSynchronize_v2"},
    {"cuLaunchHostFunc", 13010, "cuLaunchHostFunc", "cuLaunchHostFunc_v2"},
    {"cuStreamGetCaptureInfo", 12030, "cuStreamGetCaptureInfo_v2", "cuStreamGetCaptureInfo_v3"},
};

void* own_symbol(const std::string& symbol) {
  static void* library = [] {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(softgpu_error_name), &self);
    return dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  return dlsym(library, symbol.c_str());
}

void* find_function(const std::string& name, int version) {
  for (const SignatureChange& change : SIGNATURE_CHANGES) {
    if (name == change.name) {
      return own_symbol(version < change.version ? change.symbol_before : change.symbol_after);
    }
  }
  for (const char* suffix : {"_v4", "_v3", "_v2", ""}) {
    if (void* function = own_symbol(name + suffix)) {
      return function;
    }
  }
  return nullptr;
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *function = find_function(name, version);
  if (status) {
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = softgpu_error_name(code);
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return cuGetErrorName(code, text);
}
