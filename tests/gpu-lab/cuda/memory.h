// The card's memory and the host's pinned memory, and which parts of them a kernel has touched.
#pragma once
#include <sys/mman.h>

#include <map>

#include "common.h"

// No address is given out twice, so a use after a free is always noticed.
class Memory {
    static constexpr u64 SPACE = 4ull << 40, GAP = 2 << 20;
    // A kernel's footprint is kept in pieces of the size to which tensors are aligned.
    static constexpr u64 GRAIN = 256;
    enum Mark : u8 { READ = 1, WRITTEN = 2 };

    struct Allocation {
        u64 size;
        bool is_pinned;
    };

    static u8 *map(void *place, u64 size, int protection) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
        void *start = mmap(place, size, protection, flags, -1, 0);
        if (start == MAP_FAILED) throw Fault("the host refuses to map memory");
        return (u8 *)start;
    }

    const u64 base = u64(map(nullptr, SPACE, PROT_NONE));
    u8 *const marks = map(nullptr, SPACE / GRAIN, PROT_READ | PROT_WRITE);
    u64 next = base;
    std::map<u64, Allocation> allocations;
    std::vector<u64> marked;

    const Allocation *around(Range range) const {
        auto found = allocations.upper_bound(range.start);
        if (found == allocations.begin()) return nullptr;
        --found;
        return range.end <= found->first + found->second.size ? &found->second : nullptr;
    }

    [[gnu::noinline]] void mark(u64 address, u64 grain, Mark kind) {
        if (!around({address, address + 1})) throw Fault("an address outside all memory");
        if (!marks[grain]) marked.push_back(grain);
        marks[grain] |= kind;
    }

  public:
    u8 *allocate(u64 size, bool is_pinned) {
        if (next + size > base + SPACE) throw Fault("the stand-in has run out of addresses");
        u8 *start = map((void *)next, size, PROT_READ | PROT_WRITE);
        allocations[next] = {size, is_pinned};
        next += (size / GAP + 2) * GAP;
        return start;
    }

    // The allocation that starts here, or an empty range.
    Range starting_at(const void *start) const {
        auto found = allocations.find(u64(start));
        return Range::of(start, found == allocations.end() ? 0 : found->second.size);
    }

    void release(Range whole) {
        map((void *)whole.start, whole.size(), PROT_NONE);
        allocations.erase(whole.start);
    }

    bool is_ours(u64 address) const { return address - base < SPACE; }
    bool holds(Range range) const { return around(range); }
    bool is_pinned(Range range) const { return around(range) && around(range)->is_pinned; }

    // Notes a kernel's aligned access to an address that `is_ours`.
    void touch(u64 address, bool writes) {
        u64 grain = (address - base) / GRAIN;
        Mark kind = writes ? WRITTEN : READ;
        if (!(marks[grain] & kind)) mark(address, grain, kind);
    }

    // What has been touched since the last call.
    Footprint take_footprint() {
        Footprint footprint;
        auto add = [](std::vector<Range> &ranges, u64 start) {
            if (ranges.empty() || ranges.back().end != start) ranges.push_back({start, start});
            ranges.back().end += GRAIN;
        };
        std::ranges::sort(marked);
        for (u64 grain : marked) {
            add(marks[grain] & WRITTEN ? footprint.written : footprint.read, base + grain * GRAIN);
            marks[grain] = 0;
        }
        marked.clear();
        return footprint;
    }
};
