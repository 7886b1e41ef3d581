// The calls that allocate, copy and fill memory.
#include "api.h"
#include "capture.h"
#include "handles.h"

namespace {

constexpr u64 TOTAL_BYTES = u64(8) << 30;  // on every board
constexpr CUmemorytype ON_HOST = CU_MEMORYTYPE_HOST;
constexpr CUmemorytype ON_DEVICE = CU_MEMORYTYPE_DEVICE;

u64 free_bytes() {
  return TOTAL_BYTES - std::min(TOTAL_BYTES, allocations.bytes_in_use() + bytes_of_live_objects);
}

u64 allocate_memory(u64 bytes, bool pinned) {
  forbid_unsafe_call("memory is allocated");
  require(bytes, CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  require(bytes <= free_bytes(), CUDA_ERROR_OUT_OF_MEMORY, "");
  return allocations.allocate(bytes, pinned);
}

void free_memory(u64 address, bool pinned) {
  forbid_unsafe_call("memory is freed");
  run_all_streams();
  const Allocation* allocation = allocations.find(address);
  require(allocation && allocation->start == address && allocation->pinned == pinned,
          CUDA_ERROR_INVALID_VALUE, "not an allocation of this kind");
  allocations.release(address);
}

const Allocation& allocation_holding(u64 address, u64 bytes) {
  const Allocation* allocation = allocations.find(address, bytes);
  require(allocation, CUDA_ERROR_INVALID_VALUE, "the range is outside every allocation");
  return *allocation;
}

CopyEnd checked_end(CUmemorytype type, u64 address, u64 bytes) {
  require(address, CUDA_ERROR_INVALID_VALUE, "a copy's address is null");
  if (type == ON_HOST && !allocations.covers(address) && !allocations.find(address)) {
    return {address, type, Residence::PAGEABLE};
  }
  bool pinned = allocation_holding(address, bytes).pinned;
  return {address, type, pinned ? Residence::PINNED : Residence::DEVICE};
}

// Outside a capture, pageable memory is read before the call returns, and written before then too.
void submit_copy(CUmemorytype target_type, u64 target, CUmemorytype source_type, u64 source,
                 u64 bytes, CUstream handle) {
  std::shared_ptr<Stream> stream = find_stream(handle);
  if (!bytes) {
    return;
  }
  Copy copy = checked_copy(target_type, target, source_type, source, bytes);
  bool captured = stream->capture.has_value();
  if (!captured && copy.source.residence == Residence::PAGEABLE) {
    copy.staged = std::make_shared<const std::string>(reinterpret_cast<const char*>(source), bytes);
  }
  submit(stream, copy);
  if (!captured && copy.target.residence == Residence::PAGEABLE) {
    run_until(end_of(stream));
  }
}

}  // namespace

Copy checked_copy(CUmemorytype target_type, u64 target, CUmemorytype source_type, u64 source,
                  u64 bytes) {
  return {checked_end(target_type, target, bytes), checked_end(source_type, source, bytes), bytes};
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return after_init([&] { *bytes = TOTAL_BYTES; });
}

CUresult cuMemGetInfo(size_t* unused, size_t* total) {
  return in_context([&] {
    *unused = free_bytes();
    *total = TOTAL_BYTES;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return in_context([&] { *address = allocate_memory(bytes, false); });
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return in_context([&] { *address = reinterpret_cast<void*>(allocate_memory(bytes, true)); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&] { free_memory(address, false); });
}

CUresult cuMemFreeHost(void* address) {
  return in_context([&] { free_memory(u64(address), true); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* mapped, void* address, unsigned) {
  return in_context([&] {
    require(allocation_holding(u64(address), 1).pinned, CUDA_ERROR_INVALID_VALUE,
            "not pinned host memory");
    *mapped = u64(address);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  return in_context([&] { submit_copy(ON_DEVICE, target, ON_HOST, u64(source), bytes, stream); });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return in_context([&] { submit_copy(ON_HOST, u64(target), ON_DEVICE, source, bytes, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return in_context([&] { submit_copy(ON_DEVICE, target, ON_DEVICE, source, bytes, stream); });
}

// It is carried out row by row, so its simulated time is too long.
CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* copy, CUstream stream) {
  return in_context([&] {
    bool has_offsets = copy->srcXInBytes || copy->srcY || copy->srcZ || copy->dstXInBytes ||
                       copy->dstY || copy->dstZ;
    require(copy->Depth == 1 && !has_offsets, CUDA_ERROR_NOT_SUPPORTED,
            "only one plane with no offsets is simulated");
    require(std::min(copy->srcPitch, copy->dstPitch) >= copy->WidthInBytes,
            CUDA_ERROR_INVALID_VALUE, "a pitch is less than the width");
    u64 source = copy->srcMemoryType == ON_HOST ? u64(copy->srcHost) : copy->srcDevice;
    u64 target = copy->dstMemoryType == ON_HOST ? u64(copy->dstHost) : copy->dstDevice;
    for (u64 row = 0; row < copy->Height; row++) {
      submit_copy(copy->dstMemoryType, target + row * copy->dstPitch, copy->srcMemoryType,
                  source + row * copy->srcPitch, copy->WidthInBytes, stream);
    }
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, u8 value, size_t bytes, CUstream handle) {
  return in_context([&] {
    std::shared_ptr<Stream> stream = find_stream(handle);
    if (!bytes) {
      return;
    }
    allocation_holding(target, bytes);
    submit(stream, Fill{target, value, bytes});
  });
}

// The rest use the default stream, whose work is done before the call returns.

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return cuMemcpyHtoDAsync(target, source, bytes, nullptr);
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoHAsync(target, source, bytes, nullptr);
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoDAsync(target, source, bytes, nullptr);
}

CUresult cuMemsetD8(CUdeviceptr target, u8 value, size_t bytes) {
  return cuMemsetD8Async(target, value, bytes, nullptr);
}
