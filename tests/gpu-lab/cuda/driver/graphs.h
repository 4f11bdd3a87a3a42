// The calls that capture a stream's work as a graph, and launch it.
#pragma once
#include "state.h"

struct CUgraphExec_st {
    CUgraph_st graph;
};

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return call([&] {
        require(resolved(stream) == stream, "a capture of the default stream", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!capture_of(stream), "a capture within a capture", CUDA_ERROR_ILLEGAL_STATE);
        driver.captures.push_back(std::make_shared<Capture>(Capture{stream, mode}));
    });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out) {
    return call([&] {
        auto capture = capture_of(stream);
        *out = !capture              ? CU_STREAM_CAPTURE_STATUS_NONE
               : capture->is_spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *out) {
    return call([&] {
        *out = nullptr;
        auto capture = capture_of(stream);
        require(bool(capture), "the end of a capture that has not begun", CUDA_ERROR_ILLEGAL_STATE);
        driver.captures.remove(capture);
        require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
                "a capture that another thread ends", CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        require(!capture->is_spoiled, "", CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        *out = new CUgraph_st(std::move(capture->graph));
    });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *out, size_t *count) {
    *count = out ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
    for (size_t i = 0; out && i < *count; i++) out[i] = CUgraphNode(&graph->nodes[i]);
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *out) {
    *out = CUgraphNodeType(((Work *)node)->node_type);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long) {
    return call([&] { *out = new CUgraphExec_st{*graph}; });
}

CUresult cuGraphUpload(CUgraphExec, CUstream) { return CUDA_SUCCESS; }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return call([&] {
        if (auto capture = capture_of(stream))
            spoil(*capture, "a graph's launch", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        note("graph", executable->graph.nodes.size());
        for (const Work &work : executable->graph.nodes) submit(stream, work);
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete executable;
    return CUDA_SUCCESS;
}
