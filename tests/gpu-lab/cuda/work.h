// What waits in a stream or a graph.
#pragma once
#include <functional>

#include "common.h"

struct Work {
    std::string name;
    std::function<Footprint()> run;
    Range host_source = {}, host_target = {};  // Pinned memory that a copy reads or writes.
    int node_type = 0;                         // As CUgraphNodeType.
    bool computes = false;
};

// How the stand-in for a library queues a computation. It returns a CUresult.
extern "C" int gpuLabQueue(void *stream, const Work &work, const std::vector<Range> &operands);
