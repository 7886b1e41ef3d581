#include "graphs.h"

#include "api.h"
#include "capture.h"
#include "handles.h"

namespace {

// An operation is never changed, only replaced, so a queued launch keeps those it was given.
using Operations = std::vector<std::shared_ptr<const Operation>>;

struct Graph {
  Operations operations;
  std::vector<CUgraphNode> nodes;
};

struct Node {
  CUgraph graph;
  size_t index;
};

struct Executable {
  CUgraph source;
  Operations operations;
  Marker last_launch;
};

Handles<CUgraph, Graph> graphs("graph", 64, CUDA_ERROR_INVALID_VALUE);
Handles<CUgraphNode, Node> nodes("node", 0, CUDA_ERROR_INVALID_VALUE);
Handles<CUgraphExec, Executable> executables("executable graph", 128, CUDA_ERROR_INVALID_VALUE);

void require_loaded_modules(const Operations& operations) {
  for (const auto& operation : operations) {
    auto* launch = std::get_if<Launch>(operation.get());
    require(!launch || launch->module->loaded, CUDA_ERROR_INVALID_HANDLE,
            "the graph uses a function whose module was unloaded");
  }
}

void require_capture_ended(CUgraph graph) {
  for (const auto& stream : all_streams) {
    require(!stream->capture || stream->capture->graph != graph, CUDA_ERROR_ILLEGAL_STATE,
            "the graph is still being captured");
  }
}

// `change` takes the node's present operation, which must be a Kind, and returns its new one.
template <class Kind, class Change>
void update_node(CUgraphExec executable_handle, CUgraphNode node_handle, Change change) {
  std::shared_ptr<Executable> executable = executables.at(executable_handle);
  std::shared_ptr<Node> node = nodes.at(node_handle);
  require(node->graph == executable->source && node->index < executable->operations.size(),
          CUDA_ERROR_INVALID_VALUE, "the executable graph was not made with this node");
  auto& operation = executable->operations[node->index];
  auto* present = std::get_if<Kind>(operation.get());
  require(present, CUDA_ERROR_INVALID_VALUE, "the node is of another kind");
  operation = std::make_shared<const Operation>(change(*present));
}

Launch updated_launch(const Launch& present, const CUDA_KERNEL_NODE_PARAMS& wanted) {
  CUlaunchConfig config{wanted.gridDimX,  wanted.gridDimY,  wanted.gridDimZ,      wanted.blockDimX,
                        wanted.blockDimY, wanted.blockDimZ, wanted.sharedMemBytes};
  Launch launch = checked_launch(config, wanted.func, wanted.kernelParams, wanted.extra);
  launch.grid.overlapped = present.grid.overlapped;  // it belongs to the edge, which stays
  return launch;
}

u64 address_in(CUmemorytype type, const void* host, CUdeviceptr device, const CopyEnd& present) {
  require(type == present.declared || type == CU_MEMORYTYPE_UNIFIED, CUDA_ERROR_INVALID_VALUE,
          "a copy's memory types may not change");
  return type == CU_MEMORYTYPE_HOST ? u64(host) : device;
}

Copy updated_copy(const Copy& present, const CUDA_MEMCPY3D& wanted) {
  bool starts_in_first_row = !wanted.srcY && !wanted.srcZ && !wanted.srcLOD && !wanted.dstY &&
                             !wanted.dstZ && !wanted.dstLOD;
  require(wanted.Height == 1 && wanted.Depth == 1 && starts_in_first_row, CUDA_ERROR_INVALID_VALUE,
          "the copy must be one row, with a Height and a Depth of 1");
  require(wanted.WidthInBytes, CUDA_ERROR_INVALID_VALUE, "the copy is of no bytes");
  u64 target = address_in(wanted.dstMemoryType, wanted.dstHost, wanted.dstDevice, present.target);
  u64 source = address_in(wanted.srcMemoryType, wanted.srcHost, wanted.srcDevice, present.source);
  Copy copy =
      checked_copy(present.target.declared, target + wanted.dstXInBytes, present.source.declared,
                   source + wanted.srcXInBytes, wanted.WidthInBytes);
  require(copy.target.residence == present.target.residence &&
              copy.source.residence == present.source.residence,
          CUDA_ERROR_INVALID_VALUE,
          "a copy may not change between device, pinned and pageable memory");
  return copy;
}

// Launches of one executable graph run in order, even on different streams.
void launch_graph(Executable& executable, const std::shared_ptr<Stream>& stream) {
  forbid_in_capture(*stream, "a graph is launched");
  require_loaded_modules(executable.operations);
  bool timed = stream->between_timing_events;
  enqueue(stream, [timed, previous = executable.last_launch, operations = executable.operations] {
    run_until(previous);
    for (const auto& operation : operations) {
      perform(*operation, timed);
    }
  });
  executable.last_launch = end_of(stream);
}

}  // namespace

CUgraph create_graph() {
  return graphs.add(std::make_shared<Graph>());
}

CUgraphNode add_node(CUgraph handle, Operation operation) {
  std::shared_ptr<Graph> graph = graphs.at(handle);
  Node node{handle, graph->operations.size()};
  graph->operations.push_back(std::make_shared<const Operation>(std::move(operation)));
  graph->nodes.push_back(nodes.add(std::make_shared<Node>(node)));
  return graph->nodes.back();
}

void destroy_graph(CUgraph handle) {
  std::shared_ptr<Graph> graph = graphs.remove(handle);
  for (CUgraphNode node : graph->nodes) {
    nodes.remove(node);
  }
}

CUresult cuGraphDestroy(CUgraph graph) {
  return after_init([&] {
    require_capture_ended(graph);
    destroy_graph(graph);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long) {
  return in_context([&] {
    Executable executable{.source = graph, .operations = graphs.at(graph)->operations};
    require_loaded_modules(executable.operations);
    *handle = executables.add(std::make_shared<Executable>(std::move(executable)));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return after_init([&] { executables.remove(executable); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return after_init([&] { launch_graph(*executables.at(executable), find_stream(stream)); });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* wanted) {
  return after_init([&] {
    require(wanted, CUDA_ERROR_INVALID_VALUE, "the parameters are null");
    update_node<Launch>(executable, node,
                        [&](const Launch& present) { return updated_launch(present, *wanted); });
  });
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMCPY3D* wanted, CUcontext context) {
  return after_init([&] {
    require(wanted, CUDA_ERROR_INVALID_VALUE, "the parameters are null");
    require(context == PRIMARY_CONTEXT, CUDA_ERROR_INVALID_VALUE, "the context is not the node's");
    update_node<Copy>(executable, node,
                      [&](const Copy& present) { return updated_copy(present, *wanted); });
  });
}
