// The calls that copy and fill memory.
//
// A copy reaches pinned memory only when it runs. As in the real driver, other memory of the host's
// is read before the call returns, and a copy into it makes the call wait.
#pragma once
#include "state.h"

constexpr double LINK_SPEED = 12e9, MEMORY_SPEED = 300e9;

inline bool is_pinned(Range range) {
    auto next = driver.registered.upper_bound(range.start);
    return driver.memory.is_pinned(range) || (next != driver.registered.begin() && range.end <= (--next)->second);
}

inline Range on_card(CUdeviceptr start, size_t size) {
    Range range = {start, start + size};
    require(driver.memory.holds(range), "a copy that passes the bounds of an allocation");
    return range;
}

inline void require_not_freed(Range range) {
    if (driver.memory.is_ours(range.start) && !driver.memory.holds(range)) throw Fault("its memory has been freed");
}

// While kernels are skipped so are large copies, but small ones still carry their bytes.
inline bool is_left_out(size_t size) { return driver.is_skipping && size > 1 << 16; }

inline Work copying(const char *name, Range to, Range from, double speed) {
    auto run = [=] {
        require_not_freed(to);
        require_not_freed(from);
        if (!is_left_out(to.size())) memmove((void *)to.start, (void *)from.start, to.size());
        return Footprint{{from}, {to}, to.size() / speed};
    };
    return {.name = name, .run = run, .node_type = CU_GRAPH_NODE_TYPE_MEMCPY};
}

// The addresses of memory that is not pinned may be used again at once, so they are no part of a footprint.
inline Work staged_upload(Range to, Range from) {
    auto *first = (const u8 *)from.start;
    auto bytes = std::make_shared<std::vector<u8>>(first, first + (is_left_out(to.size()) ? 0 : to.size()));
    auto run = [=] {
        require_not_freed(to);
        std::ranges::copy(*bytes, (u8 *)to.start);
        return Footprint{{}, {to}, to.size() / LINK_SPEED};
    };
    return {"an upload", run};
}

inline void count_upload(size_t size) {
    note("upload", size);
    driver.uploaded += size;
    driver.has_skipped_since_upload = false;
    if (driver.is_skipping || driver.uploaded <= settings::SKIP_AFTER) return;
    driver.streams.wait_for(driver.streams.end_of_all());
    driver.is_skipping = true;
    note("skipping");
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    return call([&] {
        Range to = on_card(target, size), from = Range::of(source, size);
        count_upload(size);
        if (!is_pinned(from) && !capture_of(stream)) return submit(stream, staged_upload(to, from));
        Work work = copying("an upload", to, from, LINK_SPEED);
        if (!is_left_out(size)) work.host_source = from;
        submit(stream, work);
    });
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    return call([&] {
        Range to = Range::of(target, size);
        Work work = copying("a download", to, on_card(source, size), LINK_SPEED);
        work.host_target = to;
        // What skipped kernels have left is read as zeros, which are at least finite.
        work.run = [=, copy = work.run, is_void = is_left_out(size) || driver.has_skipped_since_upload] {
            Footprint footprint = copy();
            if (is_void) memset(target, 0, size);
            return footprint;
        };
        note("download", size);
        submit(stream, work);
        if (!is_pinned(to) && !capture_of(stream)) wait_for(driver.streams.end_of(resolved(stream)->id));
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    return call([&] { submit(stream, copying("a copy", on_card(target, size), on_card(source, size), MEMORY_SPEED)); });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream) {
    return call([&] {
        Range to = on_card(target, size);
        auto run = [=] {
            require_not_freed(to);
            if (!is_left_out(size)) memset((void *)target, value, size);
            return Footprint{{}, {to}, size / MEMORY_SPEED};
        };
        submit(stream, {.name = "a fill", .run = run, .node_type = CU_GRAPH_NODE_TYPE_MEMSET});
    });
}
