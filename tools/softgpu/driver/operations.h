// The work that a stream or a graph's node can hold.
#pragma once

#include <memory>
#include <variant>

#include "grid.h"

// A module has one function here, as Triton's do.
struct Module {
  const Kernel& kernel;
  CUfunction function = nullptr;
  int allowed_shared_bytes = 48 * 1024;
  bool loaded = true;
};

struct Launch {
  std::shared_ptr<const Module> module;
  Grid grid;
  std::vector<u64> pointers;  // the arguments that pointed into an allocation when it was made
  bool points_to_pinned = false;
};

enum class Residence { PAGEABLE, PINNED, DEVICE };

struct CopyEnd {
  u64 address;
  CUmemorytype declared;  // as the call named it: host or device
  Residence residence;
};

struct Copy {
  CopyEnd target;
  CopyEnd source;
  u64 bytes;
  std::shared_ptr<const std::string> staged;  // if set, what a pageable source held at the call
};

struct Fill {
  u64 address;
  u8 value;
  u64 bytes;
};

struct HostCall {
  CUhostFn function;
  void* argument;
};

using Operation = std::variant<Launch, Copy, Fill, HostCall>;

// These refuse what CUDA refuses at the call.
Launch checked_launch(const CUlaunchConfig& config, CUfunction function, void** parameters,
                      void** extra);
Copy checked_copy(CUmemorytype target_type, u64 target, CUmemorytype source_type, u64 source,
                  u64 bytes);

// `timed` says that the operation is in a graph which was launched between two timing events.
void perform(const Operation& operation, bool timed = false);
