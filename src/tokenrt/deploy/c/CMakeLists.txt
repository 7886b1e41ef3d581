# In your own project: add_subdirectory(<this folder>), and target_link_libraries(<yours> tokenrt).
cmake_minimum_required(VERSION 3.16)
project(tokenrt C)

# Only the driver's header and library are needed, so there need be no nvcc.
find_path(TOKENRT_CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include)
find_library(TOKENRT_CUDA_DRIVER NAMES cuda libcuda.so.1 PATHS /usr/local/cuda/lib64/stubs
             PATH_SUFFIXES nvidia tegra)
if(NOT TOKENRT_CUDA_HEADERS OR NOT TOKENRT_CUDA_DRIVER)
  message(FATAL_ERROR "tokenrt needs cuda.h, of CUDA 12 or later, and libcuda. Give their places "
                      "with -DTOKENRT_CUDA_HEADERS=<folder> and -DTOKENRT_CUDA_DRIVER=<file>.")
endif()
find_package(Threads REQUIRED)

add_library(tokenrt tokenrt.c)
set_target_properties(tokenrt PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(tokenrt PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(tokenrt SYSTEM PRIVATE "${TOKENRT_CUDA_HEADERS}")
target_link_libraries(tokenrt PRIVATE "${TOKENRT_CUDA_DRIVER}" Threads::Threads)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  add_executable(example example.c)
  target_link_libraries(example PRIVATE tokenrt)
endif()
