#include "streams.h"

#include <condition_variable>

#include "api.h"
#include "capture.h"
#include "handles.h"

namespace {

Handles<CUstream, Stream> streams("stream", 64);
std::condition_variable_any stream_freed;

void run_next(Stream& stream) {
  Work work = std::move(stream.queue.front());
  stream.queue.pop_front();
  stream.busy = true;
  try {
    work();
  } catch (const Fault& fault) {
    earlier_fault = fault.code;
    stream.busy = false;
    stream_freed.notify_all();
    throw;
  }
  stream.completed++;
  stream.busy = false;
  stream_freed.notify_all();
}

template <class Filter>
void run_streams(Filter is_included) {
  std::vector<Marker> ends;
  for (const auto& stream : all_streams) {
    if (is_included(*stream)) {
      ends.push_back(end_of(stream));
    }
  }
  for (const Marker& end : ends) {
    run_until(end);
  }
}

}  // namespace

std::shared_ptr<Stream> find_stream(CUstream handle) {
  bool is_default = !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  return is_default ? default_stream : streams.at(handle);
}

void run_until(Marker marker) {
  require_no_earlier_fault();
  while (!marker.reached()) {
    if (marker.stream->busy) {
      stream_freed.wait(driver_lock);
    } else {
      run_next(*marker.stream);
    }
    require_no_earlier_fault();
  }
}

bool try_run_until(Marker marker) {
  if (std::ranges::none_of(all_streams, &Stream::busy)) {
    run_until(marker);
  }
  return marker.reached();
}

void run_all_streams() {
  run_streams([](const Stream&) { return true; });
}

// The default stream's work runs at once, so it is ahead of the blocking streams' later work.
void enqueue(const std::shared_ptr<Stream>& stream, Work work) {
  require_no_earlier_fault();
  if (stream == default_stream) {
    forbid_default_stream_in_capture();
    run_streams([](const Stream& other) { return other.blocking; });
  } else if (Marker ahead = end_of(default_stream); stream->blocking && !ahead.reached()) {
    work = [ahead, later_work = std::move(work)] {
      run_until(ahead);
      later_work();
    };
  }
  stream->queue.push_back(std::move(work));
  stream->submitted++;
  if (stream == default_stream) {
    run_until(end_of(stream));
  }
}

void submit(const std::shared_ptr<Stream>& stream, Operation operation) {
  if (stream->capture) {
    capture_operation(*stream->capture, std::move(operation));
  } else {
    enqueue(stream, [operation = std::move(operation)] { perform(operation); });
  }
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return in_context([&] {
    std::erase_if(all_streams,
                  [](const auto& old) { return old->destroyed && end_of(old).reached(); });
    auto stream = std::make_shared<Stream>();
    stream->blocking = !(flags & CU_STREAM_NON_BLOCKING);
    all_streams.push_back(stream);
    *handle = streams.add(stream);
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return after_init([&] {
    std::shared_ptr<Stream> stream = streams.remove(handle);
    abandon_capture(*stream);
    stream->destroyed = true;
    if (!earlier_fault) {
      try_run_until(end_of(stream));
    }
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return after_init([&] {
    std::shared_ptr<Stream> stream = find_stream(handle);
    forbid_in_capture(*stream, "the stream is synchronised");
    run_until(end_of(stream));
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return after_init([&] {
    std::shared_ptr<Stream> stream = find_stream(handle);
    forbid_in_capture(*stream, "the stream is queried");
    require(try_run_until(end_of(stream)), CUDA_ERROR_NOT_READY, "");
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  return in_context([&] {
    require(function, CUDA_ERROR_INVALID_VALUE, "the host function is null");
    submit(find_stream(handle), HostCall{function, argument});
  });
}

// The last argument only says how the driver's own thread waits.
CUresult cuLaunchHostFunc_v2(CUstream handle, CUhostFn function, void* argument, unsigned) {
  return cuLaunchHostFunc(handle, function, argument);
}
