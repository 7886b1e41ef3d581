// What every CUDA call has in common: the lock, the checks that come first, and the answer.
#pragma once

#include <cstdio>
#include <exception>
#include <mutex>
#include <source_location>
#include <vector>

#include "fault.h"

// Guards all of the driver's state. Only a host function runs without it.
inline std::mutex driver_lock;

inline bool initialised = false;
inline CUresult earlier_fault = CUDA_SUCCESS;  // as on hardware, a fault in queued work is for good
inline thread_local bool in_host_function = false;
inline thread_local std::vector<CUcontext> context_stack;

inline const CUcontext PRIMARY_CONTEXT = reinterpret_cast<CUcontext>(0x100);  // the only one

inline void require_no_earlier_fault() {
  require(!earlier_fault, earlier_fault, "");
}

using Caller = std::source_location;

inline CUresult report(const Fault& fault, Caller caller) {
  if (!fault.reason.empty()) {
    std::string signature = caller.function_name();
    std::string name = signature.substr(0, signature.find('('));
    name.erase(0, name.rfind(' ') + 1);
    fprintf(stderr, "softgpu: %s: %s\n", name.c_str(), fault.reason.c_str());
  }
  return fault.code;
}

// Runs a call's body under the lock, and turns a Fault into a message and a CUresult.
template <class Body>
CUresult answer(Body body, Caller caller = Caller::current()) {
  std::lock_guard held(driver_lock);
  try {
    require(!in_host_function, CUDA_ERROR_NOT_PERMITTED, "a host function may not call CUDA");
    body();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    return report(fault, caller);
  } catch (const std::exception& error) {
    return report({CUDA_ERROR_UNKNOWN, error.what()}, caller);
  }
}

template <class Body>
CUresult after_init(Body body, Caller caller = Caller::current()) {
  auto checked = [&] {
    require(initialised, CUDA_ERROR_NOT_INITIALIZED, "cuInit comes first");
    body();
  };
  return answer(checked, caller);
}

template <class Body>
CUresult in_context(Body body, Caller caller = Caller::current()) {
  auto checked = [&] {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    require_no_earlier_fault();
    body();
  };
  return after_init(checked, caller);
}
