// Graphs. They come only from capture, so each is a single chain of operations.
#pragma once

#include "operations.h"

CUgraph create_graph();
CUgraphNode add_node(CUgraph graph, Operation operation);

// The handles of its nodes go with it.
void destroy_graph(CUgraph graph);
