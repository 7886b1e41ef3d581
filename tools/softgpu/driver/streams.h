// Streams. Their work is done as late as CUDA allows, so that a missing wait gives a wrong answer:
// it runs when something waits for it, in the thread that waits.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <thread>

#include "operations.h"

struct Capture {
  CUgraph graph;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUgraphNode last_node = nullptr;
  bool invalidated = false;
};

using Work = std::function<void()>;

struct Stream {
  bool blocking = true;  // it waits for the default stream, and that for it
  std::deque<Work> queue;
  u64 submitted = 0;
  u64 completed = 0;
  bool busy = false;  // a thread is in the middle of its work
  bool destroyed = false;
  bool between_timing_events = false;
  std::optional<Capture> capture;
};

// A point in a stream's work. One without a stream has been reached from the start.
struct Marker {
  std::shared_ptr<Stream> stream;
  u64 position = 0;

  bool reached() const {
    return !stream || stream->completed >= position;
  }
};

inline const std::shared_ptr<Stream> default_stream = std::make_shared<Stream>();

// One that is destroyed stays here until its work is done.
inline std::vector<std::shared_ptr<Stream>> all_streams{default_stream};

std::shared_ptr<Stream> find_stream(CUstream handle);

inline Marker end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->submitted};
}

// The stream must not be capturing.
void enqueue(const std::shared_ptr<Stream>& stream, Work work);

// Captures the operation if the stream is capturing, and otherwise queues it.
void submit(const std::shared_ptr<Stream>& stream, Operation operation);

// Other threads may make CUDA calls during these, if a host function runs.
void run_until(Marker marker);
void run_all_streams();

// For the queries, which must not block. It gives up if another thread is in a host function.
bool try_run_until(Marker marker);
