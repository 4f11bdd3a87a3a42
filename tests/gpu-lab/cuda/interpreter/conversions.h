// Moves between registers, and changes of type: `mov`, `selp`, `cvt` and `cvta`.
#pragma once
#include "floats.h"

template <class F>
Handler choose_copy(const Statement &one) {
    return one.name() == "mov" ? lanewise<F, F>(RULE1(x)) : lanewise<F, F, F, Bits>(RULE3(z & 1 ? x : y));
}

// `mov.b64 whole, {parts}`, or the other way round.
inline void repack(Warp &warp, const Instruction &now) {
    int parts = now.count - 1, bits = now.type.bits / parts;
    u32 mask = u32(~0ull >> (64 - bits));
    Plane whole[2] = {};
    for (int part = 0; part < parts; part++) {
        int half = part * bits / 32, shift = part * bits % 32;
        if (now.results == 1) {
            EACH(lane, LANES) whole[half][lane] |= (warp.plane(now, 1 + part)[lane] & mask) << shift;
        } else {
            EACH(lane, LANES) whole[0][lane] = (&warp.plane(now, parts))[half][lane] >> shift;
            warp.set(warp.plane(now, part), whole[0]);
        }
    }
    for (int half = 0; now.results == 1 && half * 32 < now.type.bits; half++)
        warp.set((&warp.plane(now, 0))[half], whole[half]);
}

inline Handler choose_move(const Statement &one) {
    if (one.name() == "mov" && one.operands.size() > 2) return repack;
    return one.types[0].bits == 64 ? choose_copy<Wide<u64>>(one) : choose_copy<Bits>(one);
}

inline Handler choose_address_conversion(const Statement &one) {
    using F = Wide<u64>;
    if (!one.has("shared")) return lanewise<F, F>(RULE1(x));
    return one.has("to") ? lanewise<F, F>(RULE1(x - Block::WINDOW)) : lanewise<F, F>(RULE1(x + Block::WINDOW));
}

// `cvt.f16x2.f32 both, upper, lower`
inline void convert_pair(Warp &warp, const Instruction &now) {
    auto &upper = Single::read(&warp.plane(now, 1), now.source), &lower = Single::read(&warp.plane(now, 2), now.source);
    Halves::All both;
    EACH(lane, LANES) both[2 * lane] = lower[lane], both[2 * lane + 1] = upper[lane];
    Halves::write(warp, &warp.plane(now, 0), both, now.type);
}

enum Rounding { AS_IT_IS, NEAREST, DOWN, UP, INWARD };

// Rounds to a whole number, and clamps it if the result is an integer. This one is rare, and slow.
template <class To, class From>
void convert_to_whole(Warp &warp, const Instruction &now) {
    auto values = From::read(&warp.plane(now, 1), now.source);
    typename To::All results;
    bool has_sign = now.type.kind == Type::SIGNED;
    long double top = std::ldexp(1, now.type.bits - has_sign);
    EACH(lane, LANES) {
        double x = values[lane];
        x = now.detail == NEAREST ? rint(x) : now.detail == DOWN ? floor(x) : now.detail == UP ? ceil(x) : trunc(x);
        if (now.type.is_float()) results[lane] = x;
        else results[lane] = x != x ? 0 : std::clamp<long double>(x, has_sign ? -top : 0, top - 1);
    }
    To::write(warp, &warp.plane(now, 0), results, now.type);
}

// `cvt.rm.f32.s32` and its kin, with which NVIDIA's header makes a bf16 of an integer.
inline void convert_directed(Warp &warp, const Instruction &now) {
    const Plane &wholes = warp.plane(now, 1);
    Single::All results;
    EACH(lane, LANES) {
        double exact = int(wholes[lane]);
        float nearest = exact;
        bool goes_down = now.detail == DOWN || (now.detail == INWARD && exact > 0);
        bool is_past = goes_down ? nearest > exact : nearest < exact;
        results[lane] = is_past ? nextafterf(nearest, goes_down ? -INFINITY : INFINITY) : nearest;
    }
    Single::write(warp, &warp.plane(now, 0), results, now.type);
}

// To f32, from whatever a double holds exactly. CUDA's headers use these on the way to bf16.
inline Handler choose_directed_conversion(const Statement &one) {
    Type to = one.types[0], from = one.types.back();
    auto choose = [&]<class From>(From) {
        if (one.has("rm")) return lanewise<Single, From>(RULE1(round_down(x)));
        if (one.has("rp")) return lanewise<Single, From>(RULE1(-round_down(-double(x))));
        return lanewise<Single, From>(RULE1(round_inward(x)));
    };
    if (to.kind != Type::FLOAT || to.bits != 32 || one.has("sat")) return nullptr;
    if (from.bits == 64) return from.is_float() ? choose(Double()) : nullptr;
    return from.is_float() ? nullptr : from.kind == Type::SIGNED ? choose(Narrow<i32>()) : choose(Narrow<u32>());
}

inline Handler choose_conversion(const Statement &one, Instruction &decoded) {
    Type to = one.types[0], from = one.types.back();
    decoded.detail = one.has("rm") ? DOWN : one.has("rp") ? UP : one.has("rz") * INWARD;
    if (decoded.detail && one.has("f32") && one.has("s32") && to.is_float()) return convert_directed;
    auto by_format = [](Type type, auto choose) {
        return type.is_float() ? by_float(type, choose) : by_integer(type, choose);
    };
    decoded.detail = one.has("rni") ? NEAREST : one.has("rmi") ? DOWN : one.has("rpi") ? UP : one.has("rzi") * INWARD;
    for (const char *word : {"relu", "satfinite", "pack"})
        if (one.has(word)) return nullptr;
    if (one.types.size() != 2) return nullptr;
    if (one.has("rm") || one.has("rp") || one.has("rz")) return choose_directed_conversion(one);
    if (to.paired) return convert_pair;
    if (one.has("sat")) {
        bool is_single = to.kind == Type::FLOAT && to.bits == 32 && from.kind == Type::FLOAT && from.bits == 32;
        return is_single ? lanewise<Single, Single>(RULE1(least(greatest(x, 0.f), 1.f))) : nullptr;
    }
    return by_format(to, [&]<class To>(To) {
        if (decoded.detail)
            return by_float(from, []<class From>(From) -> Handler { return convert_to_whole<To, From>; });
        return by_format(from, []<class From>(From) { return lanewise<To, From>(RULE1(x)); });
    });
}
