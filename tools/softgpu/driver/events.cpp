// Events, which order streams and read the clock.
#include "api.h"
#include "capture.h"
#include "gpu_clock.h"
#include "handles.h"

namespace {

struct Event {
  bool keeps_time;
  Marker marker;
  std::shared_ptr<double> microseconds;  // each recording has its own, and there is none before
};

Handles<CUevent, Event> events("event", 4);

void record(Event& event, const std::shared_ptr<Stream>& stream) {
  if (stream->capture) {
    require_valid(*stream->capture);
    throw Fault{CUDA_ERROR_NOT_SUPPORTED, "the driver has no events inside a capture"};
  }
  auto reading = std::make_shared<double>();
  enqueue(stream, [reading] { *reading = gpu_microseconds; });
  event.marker = end_of(stream);
  event.microseconds = reading;
  if (event.keeps_time) {
    stream->between_timing_events = !stream->between_timing_events;
  }
}

float milliseconds_between(const Event& start, const Event& end) {
  require(start.keeps_time && end.keeps_time, CUDA_ERROR_INVALID_HANDLE,
          "an event was made with CU_EVENT_DISABLE_TIMING");
  require(start.microseconds && end.microseconds, CUDA_ERROR_INVALID_HANDLE,
          "an event was never recorded");
  require(start.marker.reached() && end.marker.reached(), CUDA_ERROR_NOT_READY,
          "nothing has waited for an event, so it may not be complete");
  return (*end.microseconds - *start.microseconds) / 1000;
}

}  // namespace

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return in_context([&] {
    Event event{.keeps_time = !(flags & CU_EVENT_DISABLE_TIMING)};
    *handle = events.add(std::make_shared<Event>(event));
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return after_init([&] { events.remove(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return after_init([&] { record(*events.at(handle), find_stream(stream)); });
}

CUresult cuEventSynchronize(CUevent handle) {
  return after_init([&] { run_until(events.at(handle)->marker); });
}

CUresult cuEventQuery(CUevent handle) {
  return after_init(
      [&] { require(try_run_until(events.at(handle)->marker), CUDA_ERROR_NOT_READY, ""); });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return after_init(
      [&] { *milliseconds = milliseconds_between(*events.at(start), *events.at(end)); });
}

// The name before CUDA 12.8, which cuda.h hides.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned) {
  return after_init([&] {
    std::shared_ptr<Stream> stream = find_stream(stream_handle);
    forbid_in_capture(*stream, "the stream waits for outside work",
                      CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    enqueue(stream, [marker = events.at(handle)->marker] { run_until(marker); });
  });
}
