#include "capture.h"

#include "api.h"
#include "graphs.h"

namespace {

[[noreturn]] void invalidate(Capture& capture, const char* action,
                             CUresult code = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
  capture.invalidated = true;
  throw Fault{code, std::string(action) + " during a capture"};
}

Capture* capture_of_a_blocking_stream() {
  for (const auto& stream : all_streams) {
    if (stream->capture && stream->blocking) {
      return &*stream->capture;
    }
  }
  return nullptr;
}

bool restricts_this_thread(const Capture& capture) {
  if (capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED) {
    return false;
  }
  return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
         capture.thread == std::this_thread::get_id();
}

CUstreamCaptureStatus capture_status(const Stream& stream) {
  require(&stream != default_stream.get() || !capture_of_a_blocking_stream(),
          CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
          "the default stream is queried while a blocking stream captures");
  if (!stream.capture) {
    return CU_STREAM_CAPTURE_STATUS_NONE;
  }
  return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CUgraph end_capture(Stream& stream) {
  require(stream.capture.has_value(), CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  Capture capture = *stream.capture;
  bool from_wrong_thread = capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                           capture.thread != std::this_thread::get_id();
  if (from_wrong_thread || capture.invalidated) {
    abandon_capture(stream);
  }
  require(!from_wrong_thread, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
          "another thread began this capture");
  require_valid(capture);
  stream.capture.reset();
  return capture.graph;
}

template <class Value>
void set_if_asked(Value* place, std::type_identity_t<Value> value) {
  if (place) {
    *place = value;
  }
}

}  // namespace

void require_valid(const Capture& capture) {
  require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
          "an earlier call invalidated the capture");
}

void capture_operation(Capture& capture, Operation operation) {
  require_valid(capture);
  capture.last_node = add_node(capture.graph, std::move(operation));
}

void abandon_capture(Stream& stream) {
  if (stream.capture) {
    destroy_graph(stream.capture->graph);
  }
  stream.capture.reset();
}

void forbid_in_capture(Stream& stream, const char* action, CUresult code) {
  if (!stream.capture) {
    return;
  }
  require_valid(*stream.capture);
  invalidate(*stream.capture, action, code);
}

void forbid_in_any_capture(const char* action) {
  for (const auto& stream : all_streams) {
    if (stream->capture) {
      invalidate(*stream->capture, action);
    }
  }
}

void forbid_default_stream_in_capture() {
  if (Capture* capture = capture_of_a_blocking_stream()) {
    invalidate(*capture, "the default stream is used", CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
}

void forbid_unsafe_call(const char* action) {
  for (const auto& stream : all_streams) {
    if (stream->capture && restricts_this_thread(*stream->capture)) {
      invalidate(*stream->capture, action);
    }
  }
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return after_init([&] {
    std::shared_ptr<Stream> stream = find_stream(handle);
    require(stream != default_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the default stream cannot capture");
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
    stream->capture = Capture{create_graph(), mode, std::this_thread::get_id()};
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return after_init([&] {
    *graph = nullptr;
    *graph = end_capture(*find_stream(handle));
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return after_init([&] { *status = capture_status(*find_stream(handle)); });
}

// A capture is one chain here, so the next node depends on the last one alone.
CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   const CUgraphEdgeData** edges, size_t* dependency_count) {
  return after_init([&] {
    static const CUgraphEdgeData ORDINARY_EDGE{};
    require(status && (dependencies || !edges), CUDA_ERROR_INVALID_VALUE,
            "the status must be asked for, and edges only with their dependencies");
    std::shared_ptr<Stream> stream = find_stream(handle);
    *status = capture_status(*stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      return;
    }
    const Capture& capture = *stream->capture;
    set_if_asked(id, cuuint64_t(capture.graph));
    set_if_asked(graph, capture.graph);
    set_if_asked(dependencies, &capture.last_node);
    set_if_asked(edges, &ORDINARY_EDGE);
    set_if_asked(dependency_count, capture.last_node ? 1 : 0);
  });
}

// CUDA 12's form, which cuda.h no longer declares.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status,
                                              cuuint64_t* id, CUgraph* graph,
                                              const CUgraphNode** dependencies,
                                              size_t* dependency_count) {
  return cuStreamGetCaptureInfo_v3(handle, status, id, graph, dependencies, nullptr,
                                   dependency_count);
}
