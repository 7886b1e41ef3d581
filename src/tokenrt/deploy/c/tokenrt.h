// Runs a tokenrt bundle on the CUDA driver alone. `tokenrt package BUNDLE --c DIR` wrote this file,
// and the model.bin that it opens. Any function may be called from any thread.
#ifndef TOKENRT_H
#define TOKENRT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tokenrt_model tokenrt_model;

// The same type as CUstream and cudaStream_t. NULL is the default stream.
typedef struct CUstream_st* tokenrt_stream;

typedef enum {
  TOKENRT_OK = 0,
  TOKENRT_BAD_ARGUMENT = 1,
  TOKENRT_CANNOT_READ = 2,
  TOKENRT_DAMAGED = 3,       // or not a model, or written for another version of this library
  TOKENRT_WRONG_GPU = 4,     // the model was tuned for another GPU, or for a newer driver
  TOKENRT_PROBE_FAILED = 5,  // the model runs here, but gives wrong answers
  TOKENRT_OUT_OF_MEMORY = 6,
  TOKENRT_CUDA_FAILED = 7
} tokenrt_status;

typedef enum { TOKENRT_BGR = 0, TOKENRT_BGRX = 1 } tokenrt_format;
typedef enum { TOKENRT_HOST = 0, TOKENRT_DEVICE = 1 } tokenrt_memory;

typedef struct {
  const void* pixels;
  int width, height;  // they must equal the model's frame_width and frame_height
  size_t pitch;       // bytes from one row to the next
  tokenrt_format format;
  tokenrt_memory memory;
} tokenrt_frame;

typedef struct {
  const char* description;  // the model, its precision and its weights
  const char* bundle;       // the bundle's id
  const char* version;      // of the tokenrt that packaged it
  int frame_width, frame_height;
  int classes;
  int mask_width, mask_height;  // both are 0 for a classifier
  size_t result_bytes;
} tokenrt_info;

// Why this thread's last failed call failed.
const char* tokenrt_error(void);

// Loads a model.bin into the primary context of GPU number `device`, and runs its probe. On failure
// `*model` is NULL. It captures CUDA graphs, so meanwhile no other thread should wait for the whole
// device, as cudaDeviceSynchronize does.
tokenrt_status tokenrt_open(const char* path, int device, tokenrt_model** model);

// Waits for the model's runs, and frees it. No other call may be using it. NULL is allowed.
void tokenrt_close(tokenrt_model* model);

// What these two return lasts until tokenrt_close. A label is UTF-8, or NULL for no such class.
const tokenrt_info* tokenrt_describe(const tokenrt_model* model);
const char* tokenrt_label(const tokenrt_model* model, int index);

// Enqueues one frame on `stream`, which must be of the GPU's primary context, as the CUDA runtime's
// streams are. Keep the frame and the result valid until the stream has done that work. The
// stream must not be capturing. As with CUDA's own copies, the call returns at once only if host
// memory is pinned; a result in plain `malloc` memory makes it wait for the answer.
//
// A classifier's result is `classes` floats, its logits. A segmenter's is mask_height rows of
// mask_width class indices, a byte each. One model's runs take turns, even on different streams;
// open the file twice for two that overlap.
tokenrt_status tokenrt_run(tokenrt_model* model, const tokenrt_frame* frame, void* result,
                           size_t result_bytes, tokenrt_memory result_memory,
                           tokenrt_stream stream);

// Waits for every run that this model has been given.
tokenrt_status tokenrt_wait(tokenrt_model* model);

// Enlarges a segmenter's result to the frame's size, in host memory. Where labels repeat, a class
// gets the index of the first with its label. This is `result.mask` in Python.
tokenrt_status tokenrt_enlarge_mask(const tokenrt_model* model, const uint8_t* result,
                                    uint8_t* mask, size_t mask_pitch);

#ifdef __cplusplus
}
#endif

#endif
