// Carries out the launch table in a model.bin. tokenrt's deploy/launch_table.py works that table
// out, so nothing here knows about networks, tactics or resizing.
#include "tokenrt.h"

#include <cuda.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The file. Every field is a little-endian 64-bit word. A `place` is an offset into the buffers.

#define MAGIC "tokenrt"
#define FORMAT 1
// These mark a kernel's argument as an offset into one of the model's two device allocations.
#define IN_BUFFERS (UINT64_C(1) << 63)
#define IN_CONSTANTS (UINT64_C(1) << 62)

typedef struct {
  uint64_t start, count;  // an offset into the file, and a number of items
} span;

typedef struct {
  span cubin, entry;
  uint64_t threads, shared_bytes;
} kernel_record;

typedef struct {
  uint64_t kernel, grid[3];
  uint64_t overlaps;  // it may start before the launch before it has ended
  span arguments;
} launch_record;

// The launches from one kind of input to the result, and the part of a frame that they read.
typedef struct {
  uint64_t pixel_bytes, first_row, first_column, rows, columns;
  uint64_t place, pitch;
  span launches;
} program_record;

enum { PROGRAMS = 3 };  // one for each tokenrt_format, and one for images of the network's size

typedef struct {
  uint64_t program;
  span input;  // it is repeated to fill the program's input
  span expected;
} probe_record;

typedef struct {
  char magic[8];
  uint64_t format, checksum;  // CRC-32 of all that follows
  uint64_t file_bytes;
  uint64_t kept_bytes;  // the start of the file, which is still needed after opening
  span gpu_name;
  uint64_t sm, multiprocessors, oldest_driver;
  span description, bundle, version, labels;
  uint64_t frame_width, frame_height, mask_width, mask_height;
  span mask_rows, mask_columns;  // the result's row or column under each of the frame's
  span merged_classes;
  uint64_t buffer_bytes, result_place, result_bytes;
  span kernels, constants, probes;
  program_record programs[PROGRAMS];
} file_header;

struct tokenrt_model {
  file_header* file;
  tokenrt_info info;
  CUdevice device;
  CUcontext context;
  CUdeviceptr buffers, constants;
  CUstream stream;  // for opening
  CUmodule* modules;
  CUfunction* functions;
  CUgraphExec graphs[PROGRAMS];
  pthread_mutex_t enqueuing;
  CUevent last_run;  // the next run waits for it, since all runs share the buffers
};

#define ITEMS(type, model, part) ((type*)((char*)(model)->file + (part).start))
#define TEXT(model, part) ITEMS(const char, model, part)

// Errors.

static __thread char last_error[512];

const char* tokenrt_error(void) {
  return last_error;
}

__attribute__((format(printf, 2, 3))) static tokenrt_status fail(tokenrt_status status,
                                                                 const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

static tokenrt_status checked(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) {
    return TOKENRT_OK;
  }
  const char* name = NULL;
  cuGetErrorName(result, &name);
  return fail(result == CUDA_ERROR_OUT_OF_MEMORY ? TOKENRT_OUT_OF_MEMORY : TOKENRT_CUDA_FAILED,
              "CUDA's %.*s failed with %s.", (int)strcspn(call, "("), call,
              name ? name : "an unknown error");
}

static tokenrt_status out_of_memory(void) {
  return fail(TOKENRT_OUT_OF_MEMORY, "The host is out of memory.");
}

#define CUDA(call) checked(call, #call)
#define TRY(call)                    \
  do {                               \
    tokenrt_status failure = (call); \
    if (failure) {                   \
      return failure;                \
    }                                \
  } while (0)

// Gives the thread back the context that it had, and passes on the status of the work between.
static tokenrt_status leave_context(tokenrt_status status) {
  CUcontext ours;
  cuCtxPopCurrent(&ours);
  return status;
}

// Reading the file.

static uint32_t crc32_of(const unsigned char* bytes, size_t count) {
  uint32_t table[256], crc = UINT32_MAX;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) {
      table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0xEDB88320u : 0);
    }
  }
  for (size_t at = 0; at < count; at++) {
    crc = table[(crc ^ bytes[at]) & 0xFF] ^ (crc >> 8);
  }
  return ~crc;
}

static tokenrt_status damaged(const char* path) {
  return fail(TOKENRT_DAMAGED, "%s is damaged or cut short. Copy or package it again.", path);
}

static tokenrt_status read_and_check(tokenrt_model* model, FILE* file, const char* path) {
  file_header header;
  size_t has_header = fread(&header, sizeof header, 1, file);
  if (ferror(file) || fseek(file, 0, SEEK_END)) {
    return fail(TOKENRT_CANNOT_READ, "Cannot read %s: %s.", path, strerror(errno));
  }
  if (!has_header || memcmp(header.magic, MAGIC, sizeof MAGIC)) {
    return fail(TOKENRT_DAMAGED, "%s is not a model from `tokenrt package --c`.", path);
  }
  if (header.format != FORMAT) {
    return fail(TOKENRT_DAMAGED, "%s needs the tokenrt.c that was packaged with it.", path);
  }
  if (header.file_bytes != (uint64_t)ftell(file)) {
    return damaged(path);
  }
  if (!(model->file = malloc(header.file_bytes))) {
    return out_of_memory();
  }
  rewind(file);
  size_t skipped = offsetof(file_header, file_bytes);
  const unsigned char* covered = (const unsigned char*)model->file + skipped;
  if (!fread(model->file, header.file_bytes, 1, file) ||
      crc32_of(covered, header.file_bytes - skipped) != header.checksum) {
    return damaged(path);
  }
  return TOKENRT_OK;
}

static tokenrt_status read_file(tokenrt_model* model, const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) {
    return fail(TOKENRT_CANNOT_READ, "Cannot open %s: %s.", path, strerror(errno));
  }
  tokenrt_status status = read_and_check(model, file, path);
  fclose(file);
  return status;
}

// Setting up the GPU.

static tokenrt_status find_gpu(tokenrt_model* model, int ordinal) {
  const file_header* file = model->file;
  char name[128];
  int count, major, minor, multiprocessors, driver;
  TRY(CUDA(cuInit(0)));
  TRY(CUDA(cuDeviceGetCount(&count)));
  if (ordinal < 0 || ordinal >= count) {
    return fail(TOKENRT_BAD_ARGUMENT, "There is no GPU number %d, of %d.", ordinal, count);
  }
  TRY(CUDA(cuDeviceGet(&model->device, ordinal)));
  CUdevice gpu = model->device;
  TRY(CUDA(cuDeviceGetName(name, sizeof name, gpu)));
  TRY(CUDA(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu)));
  TRY(CUDA(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu)));
  TRY(CUDA(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu)));
  TRY(CUDA(cuDriverGetVersion(&driver)));
  if (strcmp(name, TEXT(model, file->gpu_name)) || 10 * major + minor != (int)file->sm ||
      multiprocessors != (int)file->multiprocessors) {
    return fail(TOKENRT_WRONG_GPU,
                "The model is for %s (SM %d, %d multiprocessors), and this is %s (SM %d, %d). "
                "Package it again on this GPU.",
                TEXT(model, file->gpu_name), (int)file->sm, (int)file->multiprocessors, name,
                10 * major + minor, multiprocessors);
  }
  if (driver < (int)file->oldest_driver) {
    return fail(TOKENRT_WRONG_GPU, "The model needs a newer driver. Package it again here.");
  }
  return TOKENRT_OK;
}

static tokenrt_status load_kernels(tokenrt_model* model) {
  span kernels = model->file->kernels;
  model->modules = calloc(kernels.count, sizeof(CUmodule));
  model->functions = calloc(kernels.count, sizeof(CUfunction));
  if (!model->modules || !model->functions) {
    return out_of_memory();
  }
  for (size_t at = 0; at < kernels.count; at++) {
    kernel_record kernel = ITEMS(kernel_record, model, kernels)[at];
    CUfunction* function = &model->functions[at];
    TRY(CUDA(cuModuleLoadData(&model->modules[at], TEXT(model, kernel.cubin))));
    TRY(CUDA(cuModuleGetFunction(function, model->modules[at], TEXT(model, kernel.entry))));
    TRY(CUDA(cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                (int)kernel.shared_bytes)));
  }
  return TOKENRT_OK;
}

static tokenrt_status allocate_memory(tokenrt_model* model) {
  const file_header* file = model->file;
  TRY(CUDA(cuMemAlloc(&model->buffers, file->buffer_bytes)));
  TRY(CUDA(cuMemsetD8Async(model->buffers, 0, file->buffer_bytes, model->stream)));
  TRY(CUDA(cuMemAlloc(&model->constants, file->constants.count)));
  TRY(CUDA(cuMemcpyHtoDAsync(model->constants, TEXT(model, file->constants), file->constants.count,
                             model->stream)));
  return CUDA(cuStreamSynchronize(model->stream));
}

static tokenrt_status launch_kernel(tokenrt_model* model, launch_record launch) {
  kernel_record kernel = ITEMS(kernel_record, model, model->file->kernels)[launch.kernel];
  uint64_t values[launch.arguments.count];
  void* pointers[launch.arguments.count];
  for (size_t at = 0; at < launch.arguments.count; at++) {
    uint64_t value = ITEMS(uint64_t, model, launch.arguments)[at];
    CUdeviceptr base = value & IN_BUFFERS     ? model->buffers
                       : value & IN_CONSTANTS ? model->constants
                                              : 0;
    values[at] = base + (value & ~(IN_BUFFERS | IN_CONSTANTS));
    pointers[at] = &values[at];  // a 32-bit parameter is read from its low bytes
  }
  CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
  CUlaunchConfig config = {.gridDimX = (unsigned)launch.grid[0],
                           .gridDimY = (unsigned)launch.grid[1],
                           .gridDimZ = (unsigned)launch.grid[2],
                           .blockDimX = (unsigned)kernel.threads,
                           .blockDimY = 1,
                           .blockDimZ = 1,
                           .sharedMemBytes = (unsigned)kernel.shared_bytes,
                           .hStream = model->stream,
                           .attrs = &overlap,
                           .numAttrs = launch.overlaps ? 1 : 0};
  return CUDA(cuLaunchKernelEx(&config, model->functions[launch.kernel], pointers, NULL));
}

static tokenrt_status capture_graph(tokenrt_model* model, int program) {
  span launches = model->file->programs[program].launches;
  TRY(CUDA(cuStreamBeginCapture(model->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)));
  tokenrt_status status = TOKENRT_OK;
  for (size_t at = 0; at < launches.count && !status; at++) {
    status = launch_kernel(model, ITEMS(launch_record, model, launches)[at]);
  }
  CUgraph graph = NULL;
  CUresult ended = cuStreamEndCapture(model->stream, &graph);
  if (!status) {
    status = checked(ended, "cuStreamEndCapture");
  }
  if (!status) {
    status = CUDA(cuGraphInstantiateWithFlags(&model->graphs[program], graph, 0));
  }
  if (graph) {
    cuGraphDestroy(graph);
  }
  return status;
}

// The expected bytes are what Python got from the same kernels, after they passed the bundle's
// probe.
static tokenrt_status run_probe(tokenrt_model* model, probe_record probe, char* result) {
  const file_header* file = model->file;
  program_record program = file->programs[probe.program];
  size_t input_bytes = program.rows * program.pitch;
  for (size_t done = 0; done < input_bytes; done += probe.input.count) {
    size_t count = input_bytes - done < probe.input.count ? input_bytes - done : probe.input.count;
    TRY(CUDA(cuMemcpyHtoDAsync(model->buffers + program.place + done, TEXT(model, probe.input),
                               count, model->stream)));
  }
  TRY(CUDA(cuGraphLaunch(model->graphs[probe.program], model->stream)));
  TRY(CUDA(cuMemcpyDtoHAsync(result, model->buffers + file->result_place, file->result_bytes,
                             model->stream)));
  TRY(CUDA(cuStreamSynchronize(model->stream)));
  if (memcmp(result, TEXT(model, probe.expected), file->result_bytes)) {
    return fail(TOKENRT_PROBE_FAILED, "The model fails its probe here. Package it again here.");
  }
  return TOKENRT_OK;
}

static tokenrt_status run_probes(tokenrt_model* model) {
  span probes = model->file->probes;
  char* result = malloc(model->file->result_bytes);
  tokenrt_status status = result ? TOKENRT_OK : out_of_memory();
  for (size_t at = 0; at < probes.count && !status; at++) {
    status = run_probe(model, ITEMS(probe_record, model, probes)[at], result);
  }
  free(result);
  return status;
}

static tokenrt_status set_up_gpu(tokenrt_model* model) {
  TRY(CUDA(cuStreamCreate(&model->stream, CU_STREAM_NON_BLOCKING)));
  TRY(CUDA(cuEventCreate(&model->last_run, CU_EVENT_DISABLE_TIMING)));
  TRY(load_kernels(model));
  TRY(allocate_memory(model));
  for (int program = 0; program < PROGRAMS; program++) {
    TRY(capture_graph(model, program));
  }
  return run_probes(model);
}

// The host's copy of the weights and the probe is freed, and `info` is filled from what is left.
static void keep_description(tokenrt_model* model) {
  file_header* shortened = realloc(model->file, model->file->kept_bytes);
  const file_header* file = model->file = shortened ? shortened : model->file;
  model->info = (tokenrt_info){.description = TEXT(model, file->description),
                               .bundle = TEXT(model, file->bundle),
                               .version = TEXT(model, file->version),
                               .frame_width = (int)file->frame_width,
                               .frame_height = (int)file->frame_height,
                               .classes = (int)file->labels.count,
                               .mask_width = (int)file->mask_width,
                               .mask_height = (int)file->mask_height,
                               .result_bytes = file->result_bytes};
}

static tokenrt_status load(tokenrt_model* model, const char* path, int device) {
  TRY(read_file(model, path));
  TRY(find_gpu(model, device));
  TRY(CUDA(cuDevicePrimaryCtxRetain(&model->context, model->device)));
  TRY(CUDA(cuCtxPushCurrent(model->context)));
  TRY(leave_context(set_up_gpu(model)));
  keep_description(model);
  return TOKENRT_OK;
}

tokenrt_status tokenrt_open(const char* path, int device, tokenrt_model** opened) {
  if (opened) {
    *opened = NULL;
  }
  if (!path || !opened) {
    return fail(TOKENRT_BAD_ARGUMENT, "tokenrt_open needs a path, and a place for the model.");
  }
  tokenrt_model* model = calloc(1, sizeof *model);
  if (!model) {
    return out_of_memory();
  }
  pthread_mutex_init(&model->enqueuing, NULL);
  tokenrt_status status = load(model, path, device);
  if (status) {
    tokenrt_close(model);
  } else {
    *opened = model;
  }
  return status;
}

// It may have been set up only in part. Errors are ignored, since nothing more could be done.
static void free_gpu(tokenrt_model* model) {
  if (model->last_run) {
    cuEventSynchronize(model->last_run);
    cuEventDestroy(model->last_run);
  }
  if (model->stream) {
    cuStreamSynchronize(model->stream);
    cuStreamDestroy(model->stream);
  }
  for (int program = 0; program < PROGRAMS && model->graphs[program]; program++) {
    cuGraphExecDestroy(model->graphs[program]);
  }
  for (size_t at = 0; model->modules && at < model->file->kernels.count; at++) {
    if (model->modules[at]) {
      cuModuleUnload(model->modules[at]);
    }
  }
  if (model->constants) {
    cuMemFree(model->constants);
  }
  if (model->buffers) {
    cuMemFree(model->buffers);
  }
}

void tokenrt_close(tokenrt_model* model) {
  if (!model) {
    return;
  }
  if (model->context) {
    if (cuCtxPushCurrent(model->context) == CUDA_SUCCESS) {
      free_gpu(model);
      leave_context(TOKENRT_OK);
    }
    cuDevicePrimaryCtxRelease(model->device);
  }
  pthread_mutex_destroy(&model->enqueuing);
  free(model->functions);
  free(model->modules);
  free(model->file);
  free(model);
}

const tokenrt_info* tokenrt_describe(const tokenrt_model* model) {
  return model ? &model->info : NULL;
}

const char* tokenrt_label(const tokenrt_model* model, int index) {
  if (!model || index < 0 || index >= model->info.classes) {
    return NULL;
  }
  return TEXT(model, ITEMS(span, model, model->file->labels)[index]);
}

// Running.

static tokenrt_status check_frame(const tokenrt_model* model, const tokenrt_frame* frame) {
  const tokenrt_info* info = &model->info;
  if ((unsigned)frame->format > TOKENRT_BGRX || (unsigned)frame->memory > TOKENRT_DEVICE) {
    return fail(TOKENRT_BAD_ARGUMENT, "The frame's format or memory is not a known one.");
  }
  if (frame->width != info->frame_width || frame->height != info->frame_height) {
    return fail(TOKENRT_BAD_ARGUMENT, "The frame is %dx%d, and the model was packaged for %dx%d.",
                frame->width, frame->height, info->frame_width, info->frame_height);
  }
  size_t row_bytes = model->file->frame_width * model->file->programs[frame->format].pixel_bytes;
  if (frame->pitch < row_bytes) {
    return fail(TOKENRT_BAD_ARGUMENT, "The frame's pitch is %zu bytes, and a row needs %zu.",
                frame->pitch, row_bytes);
  }
  return TOKENRT_OK;
}

// A 3D copy of depth 1, since CUDA's 2D copy may refuse a pitch that it did not choose itself.
static tokenrt_status copy_frame(tokenrt_model* model, const tokenrt_frame* frame,
                                 CUstream stream) {
  program_record program = model->file->programs[frame->format];
  const char* corner = (const char*)frame->pixels + program.first_row * frame->pitch +
                       program.first_column * program.pixel_bytes;
  CUDA_MEMCPY3D copy = {.srcPitch = frame->pitch,
                        .srcHeight = program.rows,
                        .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                        .dstDevice = model->buffers + program.place,
                        .dstPitch = program.pitch,
                        .dstHeight = program.rows,
                        .WidthInBytes = program.columns * program.pixel_bytes,
                        .Height = program.rows,
                        .Depth = 1};
  if (frame->memory == TOKENRT_HOST) {
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = corner;
  } else {
    copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = (CUdeviceptr)corner;
  }
  return CUDA(cuMemcpy3DAsync(&copy, stream));
}

static tokenrt_status enqueue(tokenrt_model* model, const tokenrt_frame* frame, void* result,
                              tokenrt_memory result_memory, CUstream stream) {
  CUdeviceptr answer = model->buffers + model->file->result_place;
  TRY(copy_frame(model, frame, stream));
  TRY(CUDA(cuGraphLaunch(model->graphs[frame->format], stream)));
  if (result_memory == TOKENRT_HOST) {
    return CUDA(cuMemcpyDtoHAsync(result, answer, model->info.result_bytes, stream));
  }
  return CUDA(cuMemcpyDtoDAsync((CUdeviceptr)result, answer, model->info.result_bytes, stream));
}

static tokenrt_status enqueue_in_turn(tokenrt_model* model, const tokenrt_frame* frame,
                                      void* result, tokenrt_memory result_memory, CUstream stream) {
  TRY(CUDA(cuStreamWaitEvent(stream, model->last_run, 0)));
  tokenrt_status status = enqueue(model, frame, result, result_memory, stream);
  // A run that failed part-way may have left work on the stream, so it is recorded too.
  CUresult recorded = cuEventRecord(model->last_run, stream);
  return status ? status : checked(recorded, "cuEventRecord");
}

tokenrt_status tokenrt_run(tokenrt_model* model, const tokenrt_frame* frame, void* result,
                           size_t result_bytes, tokenrt_memory result_memory,
                           tokenrt_stream stream) {
  if (!model || !frame || !frame->pixels || !result || (unsigned)result_memory > TOKENRT_DEVICE) {
    return fail(TOKENRT_BAD_ARGUMENT, "tokenrt_run needs a model, a frame and a result's memory.");
  }
  if (result_bytes < model->info.result_bytes) {
    return fail(TOKENRT_BAD_ARGUMENT, "The result has %zu bytes, and needs %zu.", result_bytes,
                model->info.result_bytes);
  }
  TRY(check_frame(model, frame));
  TRY(CUDA(cuCtxPushCurrent(model->context)));
  pthread_mutex_lock(&model->enqueuing);
  tokenrt_status status = enqueue_in_turn(model, frame, result, result_memory, stream);
  pthread_mutex_unlock(&model->enqueuing);
  return leave_context(status);
}

tokenrt_status tokenrt_wait(tokenrt_model* model) {
  if (!model) {
    return fail(TOKENRT_BAD_ARGUMENT, "tokenrt_wait needs a model.");
  }
  TRY(CUDA(cuCtxPushCurrent(model->context)));
  return leave_context(CUDA(cuEventSynchronize(model->last_run)));
}

tokenrt_status tokenrt_enlarge_mask(const tokenrt_model* model, const uint8_t* result,
                                    uint8_t* mask, size_t mask_pitch) {
  if (!model || !model->info.mask_width || !result || !mask ||
      mask_pitch < model->file->frame_width) {
    return fail(TOKENRT_BAD_ARGUMENT,
                "tokenrt_enlarge_mask needs a segmenter, its result, and a mask whose pitch is at "
                "least the frame's width.");
  }
  const file_header* file = model->file;
  const uint64_t* rows = ITEMS(uint64_t, model, file->mask_rows);
  const uint64_t* columns = ITEMS(uint64_t, model, file->mask_columns);
  const uint8_t* merged = ITEMS(uint8_t, model, file->merged_classes);
  const size_t width = file->frame_width;
  for (size_t row = 0; row < file->frame_height; row++, mask += mask_pitch) {
    if (row > 0 && rows[row] == rows[row - 1]) {
      memcpy(mask, mask - mask_pitch, width);
      continue;
    }
    const uint8_t* source = result + rows[row] * file->mask_width;
    for (size_t column = 0; column < width; column++) {
      mask[column] = merged[source[columns[column]]];
    }
  }
  return TOKENRT_OK;
}
