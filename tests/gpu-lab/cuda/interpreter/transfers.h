// Loads, stores and `cp.async`.
#pragma once
#include "warp.h"

// A lane's address. Those of shared memory may be in 32-bit registers, and come back as generic ones.
inline u64 address_of(Warp &warp, const Instruction &now, int operand, int lane) {
    if (now.is_shared) return Block::WINDOW + u32(warp.plane(now, operand)[lane] + now.offsets[0]);
    return warp.wide(now, operand, lane) + now.offsets[0];
}

template <int Size>
void require_aligned(u64 address) {
    if (address % Size) fail("a misaligned address");
}

inline bool is_shared(u64 address) { return address >> 32 == Block::WINDOW >> 32; }

template <int Size>
inline u8 *reach(const Block &block, u64 address, bool writes) {
    if (block.memory.is_ours(address)) block.memory.touch(address, writes);
    else if (!block.own.holds({address, address + Size})) fail("an address outside all memory");
    return (u8 *)address;
}

template <int Size>
inline const u8 *read_at(const Block &block, u64 address) {
    require_aligned<Size>(address);
    return is_shared(address) ? block.shared.read<Size>(address) : reach<Size>(block, address, false);
}

template <int Size>
inline void write_at(const Block &block, u64 address, const void *from) {
    require_aligned<Size>(address);
    if (is_shared(address)) block.shared.write<Size>(address, from);
    else memcpy(reach<Size>(block, address, true), from, Size);
}

// The plane of each of the `Count` parts that a lane moves, of which a 64-bit value is two.
template <int Count>
std::array<Plane *, Count> planes_from(Warp &warp, const Instruction &now, int first) {
    std::array<Plane *, Count> planes;
    bool is_wide = now.type.bits == 64;
    for (int i = 0; i < Count; i++) planes[i] = &warp.plane(now, first + (i >> is_wide)) + (i & is_wide);
    return planes;
}

inline std::array<u64, LANES> addresses_of(Warp &warp, const Instruction &now, int operand) {
    std::array<u64, LANES> addresses;
    const Plane *halves = &warp.plane(now, operand);
    i32 offset = now.offsets[0];
    if (now.is_shared) {
        EACH(lane, LANES) addresses[lane] = Block::WINDOW + u32(halves[0][lane] + offset);
    } else {
        EACH(lane, LANES) addresses[lane] = (halves[0][lane] | u64(halves[1][lane]) << 32) + offset;
    }
    return addresses;
}

// Neighbours often read the same place, or the same 16 places, and those are checked only once.
template <class Part, int Count>
[[gnu::flatten]] void load(Warp &warp, const Instruction &now) {
    constexpr int SIZE = sizeof(Part) * Count, HALF = LANES / 2;
    const Block block = *warp.block;
    auto addresses = addresses_of(warp, now, now.results);
    bool is_doubled = warp.active == ALL_LANES && !memcmp(&addresses[0], &addresses[HALF], sizeof addresses / 2);
    alignas(64) Part parts[LANES * Count] = {};
    u64 last = 0;
    const u8 *from = nullptr;
    for (u32 left = warp.active >> (is_doubled ? HALF : 0); left; left &= left - 1) {
        int lane = std::countr_zero(left);
        if (!from || addresses[lane] != last) from = read_at<SIZE>(block, last = addresses[lane]);
        memcpy(&parts[lane * Count], from, SIZE);
    }
    if (is_doubled) memcpy(&parts[HALF * Count], parts, sizeof parts / 2);
    Plane values[Count];
    EACH(lane, LANES) {
#pragma GCC unroll 4
        for (int i = 0; i < Count; i++) values[i][lane] = parts[lane * Count + i];
    }
    auto planes = planes_from<Count>(warp, now, 0);
    for (int i = 0; i < Count; i++) warp.set(*planes[i], values[i]);
}

// From an address that is a symbol, and so the same in all lanes.
template <class Part, int Count>
void load_for_all(Warp &warp, const Instruction &now) {
    auto planes = planes_from<Count>(warp, now, 0);
    auto *parts = (const Part *)read_at<sizeof(Part) * Count>(*warp.block, address_of(warp, now, now.results, 0));
    for (int i = 0; i < Count; i++) {
        Plane values;
        values.fill(parts[i]);
        warp.set(*planes[i], values);
    }
}

template <class Part, int Count>
[[gnu::flatten]] void store(Warp &warp, const Instruction &now) {
    const Block block = *warp.block;
    auto addresses = addresses_of(warp, now, 0);
    auto planes = planes_from<Count>(warp, now, 1);
    alignas(64) Part parts[LANES * Count];
    EACH(lane, LANES) {
#pragma GCC unroll 4
        for (int i = 0; i < Count; i++) parts[lane * Count + i] = (*planes[i])[lane];
    }
    warp.each([&](int lane) { write_at<sizeof(Part) * Count>(block, addresses[lane], &parts[lane * Count]); });
}

template <class Part>
Handler choose_transfer_of(const Statement &one, int count) {
    auto of = [&]<int Count>() -> Handler {
        if (one.name() == "st") return store<std::make_unsigned_t<Part>, Count>;
        return one.operands.back().bits ? load<Part, Count> : load_for_all<Part, Count>;
    };
    if (count == 1) return of.template operator()<1>();
    if (count == 2) return of.template operator()<2>();
    return count == 4 ? of.template operator()<4>() : nullptr;
}

inline Handler choose_transfer(const Statement &one) {
    Type type = one.types[0];
    int count = one.operands.size() - 1;
    bool has_sign = type.kind == Type::SIGNED;
    if (type.bytes() == 1)
        return has_sign ? choose_transfer_of<int8_t>(one, count) : choose_transfer_of<u8>(one, count);
    if (type.bytes() == 2)
        return has_sign ? choose_transfer_of<int16_t>(one, count) : choose_transfer_of<u16>(one, count);
    return choose_transfer_of<u32>(one, count * type.bytes() / 4);
}

// The bytes are held back until the lane waits for them. Those beyond the source's size are zeros.
template <int Size>
[[gnu::flatten]] void begin_copy(Warp &warp, const Instruction &now) {
    bool is_predicated = now.detail;
    warp.each([&](int lane) {
        u32 last = warp.plane(now, now.count - 1)[lane], present = !is_predicated ? last : last & 1 ? 0 : Size;
        u64 source = warp.wide(now, 1, lane) + now.offsets[1];
        Copy copy = {{}, u32(address_of(warp, now, 0, lane)), warp.committed[lane], Size, u8(lane)};
        require_aligned<Size>(source | copy.target);
        if (present > Size) fail("a source that is larger than its copy");
        if (present && !warp.block->memory.is_ours(source)) fail("a source outside global memory");
        if (present == Size) memcpy(copy.bytes, reach<Size>(*warp.block, source, false), Size);
        else if (present) memcpy(copy.bytes, reach<Size>(*warp.block, source, false), present);
        warp.block->shared.begin_copy<Size>(copy.target);
        warp.copies.push_back(copy);
    });
}

inline void commit_copies(Warp &warp, const Instruction &) {
    warp.each([&](int lane) { warp.committed[lane]++; });
}

// Ends all but the latest `detail` groups.
[[gnu::flatten]] inline void wait_for_groups(Warp &warp, const Instruction &now) {
    const SharedMemory shared = warp.block->shared;
    std::erase_if(warp.copies, [&](const Copy &copy) {
        if (!(warp.active >> copy.lane & 1) || copy.group + now.detail >= warp.committed[copy.lane]) return false;
        if (copy.size == 16) shared.end_copy<16>(copy.target, copy.bytes);
        else if (copy.size == 8) shared.end_copy<8>(copy.target, copy.bytes);
        else shared.end_copy<4>(copy.target, copy.bytes);
        return true;
    });
}

inline void wait_for_all(Warp &warp, const Instruction &now) {
    commit_copies(warp, now);
    wait_for_groups(warp, now);
}

inline Handler choose_async_copy(const Statement &one, Instruction &decoded) {
    if (one.has("bulk") || one.has("mbarrier") || one.has("L2::cache_hint")) return nullptr;
    if (one.has("commit_group")) return commit_copies;
    if (one.has("wait_all")) return wait_for_all;
    if (one.has("wait_group")) {
        decoded.detail = stoi(one.operands[0].name);
        return wait_for_groups;
    }
    int size = stoi(one.operands[2].name);
    decoded.detail = one.operands.back().bits == 1;
    if (size == 16) return begin_copy<16>;
    return one.has("cg") ? nullptr : size == 8 ? begin_copy<8> : size == 4 ? begin_copy<4> : nullptr;
}
