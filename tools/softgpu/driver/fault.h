// How a broken rule travels from where it is found to the CUDA call that reports it.
#pragma once

#include <cuda.h>

#include <string>

struct Fault {
  CUresult code;
  std::string reason;  // printed on stderr, unless it is empty
};

inline void require(bool holds, CUresult code, const char* reason) {
  if (!holds) {
    throw Fault{code, reason};
  }
}
