// The objects behind CUDA's handles.
#pragma once

#include <map>
#include <memory>

#include "fault.h"
#include "numbers.h"

// No handle is given out twice, so a stale one, or one of another kind, is always refused.
inline u64 last_handle = 0x1000;

// Every live object takes some of the GPU's memory, so that a leak shows in cuMemGetInfo.
inline u64 bytes_of_live_objects = 0;

template <class Handle, class Object>
class Handles {
 public:
  Handles(const char* noun, u64 nominal_kib, CUresult refusal = CUDA_ERROR_INVALID_HANDLE)
      : noun_(noun), nominal_bytes_(nominal_kib * 1024), refusal_(refusal) {}

  Handle add(std::shared_ptr<Object> object) {
    last_handle += 16;
    Handle handle = reinterpret_cast<Handle>(last_handle);
    live_[handle] = std::move(object);
    bytes_of_live_objects += nominal_bytes_;
    return handle;
  }

  std::shared_ptr<Object> at(Handle handle) const {
    auto found = live_.find(handle);
    if (found == live_.end()) {
      throw Fault{refusal_, "this " + noun_ + " never existed, or exists no longer"};
    }
    return found->second;
  }

  std::shared_ptr<Object> remove(Handle handle) {
    std::shared_ptr<Object> object = at(handle);
    live_.erase(handle);
    bytes_of_live_objects -= nominal_bytes_;
    return object;
  }

 private:
  std::string noun_;
  u64 nominal_bytes_;
  CUresult refusal_;
  std::map<Handle, std::shared_ptr<Object>> live_;
};
