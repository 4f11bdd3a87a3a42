// The calls for streams and events.
#pragma once
#include "state.h"

struct CUevent_st {
    bool is_timed;
    Clock clock = {};
    std::shared_ptr<double> seconds = {};  // Negative until its record has run.
    std::weak_ptr<Capture> capture = {};
    bool is_captured = false;
};

CUresult cuStreamCreate(CUstream *out, unsigned) {
    return call([&] {
        require_context();
        *out = new CUstream_st{driver.streams.create()};
    });
}

// Its work still runs.
CUresult cuStreamDestroy(CUstream stream) {
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call([&] {
        if (auto capture = capture_of(stream)) spoil(*capture, "a wait", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require_no_capture("a wait");
        wait_for(driver.streams.end_of(resolved(stream)->id));
    });
}

inline void require_no_capture_at_all(const std::string &what) {
    for (auto &capture : driver.captures) spoil(*capture, what, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult cuCtxSynchronize() {
    return call([&] {
        require_context();
        require_no_capture_at_all("a wait");
        wait_for(driver.streams.end_of_all());
    });
}

CUresult cuEventCreate(CUevent *out, unsigned flags) {
    return call([&] {
        require_context();
        *out = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING)};
    });
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call([&] {
        auto capture = capture_of(stream);
        *event = {.is_timed = event->is_timed, .capture = capture, .is_captured = bool(capture)};
        if (capture) return;
        auto seconds = event->seconds = std::make_shared<double>(-1);
        auto run = [=] {
            *seconds = driver.streams.seconds;
            return Footprint{};
        };
        submit(stream, {"an event", run});
        event->clock = driver.streams.end_of(resolved(stream)->id);
    });
}

inline void require_uncaptured(CUevent event) {
    if (auto capture = event->capture.lock()) spoil(*capture, "a wait for a captured event", CUDA_ERROR_CAPTURED_EVENT);
    require(!event->is_captured, "a wait for an event that was last recorded in a capture");
}

// A real capture can take in a second stream that waits for one of its events. This one cannot.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return call([&] {
        if (auto capture = capture_of(stream)) {
            if (event->capture.lock() == capture) return;
            spoil(*capture, "a stream's wait for work outside the graph", CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        }
        require_uncaptured(event);
        note("stream-wait");
        if (settings::DROP != "stream-wait") driver.streams.put_after(resolved(stream)->id, event->clock);
    });
}

CUresult cuEventSynchronize(CUevent event) {
    return call([&] {
        require_uncaptured(event);
        require_no_capture("a wait");
        wait_for(event->clock);
    });
}

// The first answer is that the work has not ended, and it ends before the second.
CUresult cuEventQuery(CUevent event) {
    return call([&] {
        require_uncaptured(event);
        require_no_capture("a query");
        bool is_first = event->seconds && *event->seconds == -1;
        if (is_first) *event->seconds = -2;
        require(!is_first, "", CUDA_ERROR_NOT_READY);
        driver.streams.wait_for(event->clock);
    });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return call([&] {
        for (CUevent event : {start, end}) {
            require(event->is_timed && event->seconds, "timing an event that has no time", CUDA_ERROR_INVALID_HANDLE);
            require(*event->seconds >= 0, "timing an event before it has been waited for", CUDA_ERROR_NOT_READY);
        }
        *milliseconds = 1e3 * (*end->seconds - *start->seconds);
    });
}

CUresult cuCtxRecordEvent(CUcontext, CUevent event) {
    return call([&] {
        require_no_capture_at_all("an event on the context");
        *event = {event->is_timed, driver.streams.end_of_all()};
    });
}

CUresult cuCtxWaitEvent(CUcontext, CUevent event) {
    return call([&] {
        require_no_capture_at_all("an event on the context");
        if (settings::DROP != "stream-wait") driver.streams.put_all_after(event->clock);
    });
}
