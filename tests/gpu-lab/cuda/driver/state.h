// The driver's state, and what every one of its calls goes through.
#pragma once
#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <sstream>
#include <thread>

#include "../memory.h"
#include "../settings.h"
#include "streams.h"

// A call that the real driver would answer with an error, and after which the context still works.
struct Refusal {
    CUresult code;
    std::string why;
};

struct CUgraph_st {
    std::deque<Work> nodes;
};

struct CUstream_st {
    size_t id;
};

struct Capture {
    CUstream_st *stream;
    CUstreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    CUgraph_st graph = {};
    bool is_spoiled = false;
};

struct Driver {
    std::mutex mutex;
    Memory memory;
    std::map<u64, u64> registered;  // The starts and ends of memory that the host has pinned itself.
    u64 used = 0, uploaded = 0;
    Streams streams;
    CUstream_st default_stream = {streams.create()};
    std::list<std::shared_ptr<Capture>> captures;
    bool is_skipping = settings::SKIP, has_failed = false;
    bool has_skipped_since_upload = false;
    int log = settings::KEEP.empty() ? -1 : open((settings::KEEP + "/launches.tsv").c_str(), LOG_FLAGS, 0666);

    static constexpr int LOG_FLAGS = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
};

// It is never destroyed, as other threads may still call while the process ends.
inline Driver &driver = *new Driver;
inline thread_local CUcontext current_context = nullptr;

// Adds a line to `launches.tsv`.
void note(const char *kind, const auto &...fields) {
    if (driver.log < 0) return;
    std::ostringstream line;
    ((line << kind), ..., (line << '\t' << fields)) << '\n';
    if (write(driver.log, line.view().data(), line.view().size()) < 0) perror("gpu-lab: launches.tsv");
}

inline void complain(const std::string &what) {
    fprintf(stderr, "gpu-lab: %s\n", what.c_str());
    note("fault", what);
}

// Carries out one of the driver's calls. As on a card, every call fails once some work has.
CUresult call(auto act) {
    std::lock_guard lock(driver.mutex);
    if (driver.has_failed) return CUDA_ERROR_LAUNCH_FAILED;
    try {
        act();
        return CUDA_SUCCESS;
    } catch (const Refusal &refusal) {
        if (!refusal.why.empty()) complain(refusal.why);
        return refusal.code;
    } catch (const Fault &fault) {
        complain(fault.what());
        driver.has_failed = true;
        return CUDA_ERROR_LAUNCH_FAILED;
    }
}

inline void require(bool holds, const std::string &otherwise, CUresult code = CUDA_ERROR_INVALID_VALUE) {
    if (!holds) throw Refusal{code, otherwise};
}

inline void require_context() {
    require(current_context, "a call from a thread that has no context", CUDA_ERROR_INVALID_CONTEXT);
}

inline CUstream resolved(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ? &driver.default_stream : stream;
}

inline std::shared_ptr<Capture> capture_of(CUstream stream) {
    for (auto &capture : driver.captures)
        if (capture->stream == stream) return capture;
    return nullptr;
}

[[noreturn]] inline void spoil(Capture &capture, const std::string &what, CUresult code) {
    capture.is_spoiled = true;
    throw Refusal{code, what + " during a capture"};
}

// Refuses a call that may wait or allocate, if the mode of some capture forbids it to this thread.
inline void require_no_capture(const std::string &what) {
    for (auto &capture : driver.captures) {
        bool is_own = capture->thread == std::this_thread::get_id();
        if (is_own ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
            spoil(*capture, what, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
}

// Queues work on a stream, or adds it to the graph that the stream is capturing.
inline void submit(CUstream stream, Work work) {
    auto capture = capture_of(stream);
    driver.has_skipped_since_upload |= driver.is_skipping && work.computes;
    if (!capture) return driver.streams.queue(resolved(stream)->id, std::move(work));
    require(!capture->is_spoiled, "", CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    capture->graph.nodes.push_back(std::move(work));
}

// A wait by the host.
inline void wait_for(const Clock &clock) {
    note("wait");
    driver.streams.wait_for(clock);
}
