// Stream capture, and what it forbids. A forbidden call also invalidates the capture.
#pragma once

#include "streams.h"

void capture_operation(Capture& capture, Operation operation);

// Ends the stream's capture, if it has one, and destroys the graph.
void abandon_capture(Stream& stream);

void require_valid(const Capture& capture);

void forbid_in_capture(Stream& stream, const char* action,
                       CUresult code = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
void forbid_in_any_capture(const char* action);
void forbid_default_stream_in_capture();

// For what cuda.h calls potentially unsafe, such as allocating. Each capture's mode decides.
void forbid_unsafe_call(const char* action);
