// A warp's state, and the form in which it takes its instructions.
#pragma once
#include <array>

#include "../memory.h"
#include "ptx.h"
#include "shared.h"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;

// A loop that is to be vectorised, and so must not be unrolled first.
#define EACH(index, count) _Pragma("GCC unroll 1") for (int index = 0; index < (count); index++)

// One 32-bit register of every lane. A 64-bit register is two planes, with the low halves first. A
// predicate is the lowest bit of one.
struct alignas(64) Plane : std::array<u32, LANES> {
    u32 lowest_bits() const {
        u32 bits = 0;
        EACH(lane, LANES) bits |= ((*this)[lane] & 1) << lane;
        return bits;
    }
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp &, const Instruction &);

enum class Flow : u8 {
    PLAIN,
    BRANCH,
    EXIT,
    MEMBERS,  // It waits for the lanes that its last operand names.
    ALIGNED,  // All 32 lanes take part.
    BARRIER,
};

struct Instruction {
    Handler run = nullptr;
    const int *places = nullptr;  // Of its operands.
    int guard = -1;
    int detail = 0;  // A branch's target, or whatever else the handler needs.
    i32 offsets[2] = {};
    Type type, source;  // The first and the last type that it names.
    Flow flow = Flow::PLAIN;
    bool is_shared = false;  // Whether its address is one of shared memory.
    u8 count = 0, results = 0;
    bool is_guard_inverted = false;
};

// What a block's warps have in common.
struct Block {
    // Where the generic addresses of shared memory start.
    static constexpr u64 WINDOW = 1ull << 56;
    Memory &memory;
    SharedMemory shared;
    Range own;  // The kernel's parameters, tables and local variables.
};

// One lane's `cp.async`.
struct Copy {
    u8 bytes[16];
    u32 target, group;
    u8 size, lane;
};

struct Warp {
    Block *block = nullptr;
    Plane *planes = nullptr;
    u32 active = 0;  // The lanes that take part in the present instruction.
    std::vector<Copy> copies;
    u32 committed[LANES] = {};  // How many groups of copies each lane has closed.

    Plane &plane(const Instruction &now, int operand) { return planes[now.places[operand]]; }

    u64 wide(const Instruction &now, int operand, int lane) {
        Plane *halves = &plane(now, operand);
        return halves[0][lane] | u64(halves[1][lane]) << 32;
    }

    [[gnu::always_inline]] void set(Plane &target, const Plane &values) {
        if (active == ALL_LANES) target = values;
        else blend(target, values);
    }

    [[gnu::noinline]] void blend(Plane &__restrict target, const Plane &__restrict values) const {
        u32 lanes = active;
        EACH(lane, LANES) target[lane] = lanes >> lane & 1 ? values[lane] : target[lane];
    }

    [[gnu::always_inline]] void each(auto act) const {
        for (u32 left = active; left; left &= left - 1) act(std::countr_zero(left));
    }
};
