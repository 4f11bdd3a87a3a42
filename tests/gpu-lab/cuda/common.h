// What the driver, the interpreter and cuBLASLt's stand-in all use.
#pragma once
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// Something that a real card would refuse, or do unpredictably.
struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Throws from a loop that must stay quick.
[[noreturn, gnu::noinline, gnu::cold]] inline void fail(const char *what) { throw Fault(what); }

// Addresses from `start` up to `end`.
struct Range {
    u64 start = 0, end = 0;
    static Range of(const void *first, u64 bytes) { return {u64(first), u64(first) + bytes}; }
    u64 size() const { return end - start; }
    bool meets(Range other) const { return std::max(start, other.start) < std::min(end, other.end); }
    bool holds(Range other) const { return other.start >= start && other.end <= end; }
    auto operator<=>(const Range &) const = default;
};

// The memory that a launch or a copy has touched, and a nominal time for it.
struct Footprint {
    std::vector<Range> read, written;
    double seconds = 0;
};

inline float from_bf16(u16 bits) { return std::bit_cast<float>(u32(bits) << 16); }

inline u16 to_bf16(float value) {
    u32 bits = std::bit_cast<u32>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
