// From a cubin to its decoded kernel.
#pragma once

#include "kernel.h"

// Each cubin is decoded once, and its kernel lasts as long as the process.
const Kernel& kernel_of_cubin(const void* image);
