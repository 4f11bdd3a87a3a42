// The calls that allocate and free memory.
#pragma once
#include "state.h"

inline Range allocate_on_card(size_t size) {
    require_context();
    require(size, "an allocation of no bytes");
    require(driver.used + size <= settings::MEMORY, "", CUDA_ERROR_OUT_OF_MEMORY);
    u8 *start = driver.memory.allocate(size, false);
    driver.used += size;
    // A real card's new memory need not be zeros.
    if (!driver.is_skipping) memset(start, 0xFF, std::min<size_t>(size, 256 << 20));
    return Range::of(start, size);
}

inline Range allocation_at(const void *start) {
    Range whole = driver.memory.starting_at(start);
    require(whole.size(), "a free of what is no allocation");
    return whole;
}

// The real driver waits for the whole card first.
inline Range free_now(const void *start) {
    require_no_capture("a free");
    Range whole = allocation_at(start);
    wait_for(driver.streams.end_of_all());
    driver.memory.release(whole);
    return whole;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    return call([&] {
        require_context();
        *free = settings::MEMORY - driver.used;
        *total = settings::MEMORY;
    });
}

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
    return call([&] {
        require_no_capture("an allocation");
        *out = allocate_on_card(size).start;
    });
}

CUresult cuMemFree(CUdeviceptr start) {
    return call([&] { driver.used -= free_now((void *)start).size(); });
}

// In a stream, allocating and freeing count as writes, so other streams must be put in order with them.
CUresult cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream stream) {
    return call([&] {
        if (!capture_of(stream)) require_no_capture("an allocation");
        Range whole = allocate_on_card(size);
        *out = whole.start;
        auto run = [=] { return Footprint{{}, {whole}}; };
        submit(stream, {.name = "an allocation", .run = run, .node_type = CU_GRAPH_NODE_TYPE_MEM_ALLOC});
    });
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream stream) {
    return call([&] {
        if (auto capture = capture_of(stream)) spoil(*capture, "a free", CUDA_ERROR_INVALID_VALUE);
        require_no_capture("a free");
        Range whole = allocation_at((void *)start);
        driver.used -= whole.size();
        auto run = [=] {
            driver.memory.release(whole);
            return Footprint{{}, {whole}};
        };
        submit(stream, {"a free", run});
    });
}

CUresult cuMemHostAlloc(void **out, size_t size, unsigned) {
    return call([&] {
        require_context();
        require_no_capture("an allocation of pinned memory");
        *out = size ? driver.memory.allocate(size, true) : nullptr;
    });
}

CUresult cuMemAllocHost(void **out, size_t size) { return cuMemHostAlloc(out, size, 0); }

CUresult cuMemFreeHost(void *start) {
    return start ? call([&] { free_now(start); }) : CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned) {
    return call([&] {
        require_context();
        require_no_capture("pinning memory");
        driver.registered[u64(start)] = u64(start) + size;
    });
}

CUresult cuMemHostUnregister(void *start) {
    return call([&] {
        require_no_capture("unpinning memory");
        wait_for(driver.streams.end_of_all());
        require(driver.registered.erase(u64(start)), "unpinning what is not pinned");
    });
}
