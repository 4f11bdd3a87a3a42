// Arithmetic on integers and bits. Each `choose_` function gives null for an instruction that it lacks.
#pragma once
#include "lanewise.h"

template <class T>
T shift_left(T x, u32 by) {
    return by < 8 * sizeof x ? x << by : 0;
}

template <class T>
T shift_right(T x, u32 by) {
    return by < 8 * sizeof x ? x >> by : x >> (8 * sizeof x - 1) >> 1;
}

template <class T>
T high_product(T x, T y) {
    using Longer = std::conditional_t<sizeof x == 8, __int128, i64>;
    return Longer(x) * Longer(y) >> 8 * sizeof x;
}

template <class T>
T extract_field(T x, u32 first, u32 length) {
    u32 spare = 8 * sizeof x - std::min<u32>(u8(length), 8 * sizeof x);
    return shift_right(shift_left(shift_right(x, u8(first)), spare), spare);
}

template <class T>
T insert_field(T field, T into, u32 first, u32 length) {
    T mask = shift_left(T(shift_left(T(1), u8(length)) - 1), u8(first));
    return (into & ~mask) | (shift_left(field, u8(first)) & mask);
}

inline u32 permute_bytes(u32 low, u32 high, u32 choices) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, choices >>= 4) {
        u32 byte = (choices & 4 ? high : low) >> 8 * (choices & 3) & 0xFF;
        result |= (choices & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
}

inline u32 look_up_bits(u32 x, u32 y, u32 z, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? x : ~x) & (row & 2 ? y : ~y) & (row & 1 ? z : ~z);
    return result;
}

// Products that are twice as wide as their factors.
template <class F>
Handler choose_wide(const Statement &one) {
    using Long = std::conditional_t<std::is_signed_v<typename F::All::value_type>, i64, u64>;
    if (one.types[0].bits == 16)
        return one.name() == "mul" ? lanewise<Bits, F, F>(RULE2(x * y)) : lanewise<Bits, F, F, Bits>(RULE3(x * y + z));
    if (one.name() == "mul") return lanewise<Wide<Long>, F, F>(RULE2(Long(x) * y));
    return lanewise<Wide<Long>, F, F, Wide<Long>>(RULE3(Long(x) * y + z));
}

// What does not depend on the sign, or on the bits above a narrow type's.
template <class F>
Handler choose_signless(const Statement &one) {
    const std::string &name = one.name();
    if (name == "add") return lanewise<F, F, F>(RULE2(x + y));
    if (name == "sub") return lanewise<F, F, F>(RULE2(x - y));
    if (name == "mul" && one.has("lo")) return lanewise<F, F, F>(RULE2(x * y));
    if (name == "mad" && one.has("lo")) return lanewise<F, F, F, F>(RULE3(x * y + z));
    if (name == "neg") return lanewise<F, F>(RULE1(-x));
    if (name == "and") return lanewise<F, F, F>(RULE2(x & y));
    if (name == "or") return lanewise<F, F, F>(RULE2(x | y));
    if (name == "xor") return lanewise<F, F, F>(RULE2(x ^ y));
    if (name == "not") return lanewise<F, F>(RULE1(~x));
    if (name == "shl") return lanewise<F, F, Bits>(RULE2(shift_left(x, y)));
    if (name == "popc") return lanewise<Bits, F>(RULE1(std::popcount(x)));
    if (name == "clz") return lanewise<Bits, F>(RULE1(std::countl_zero(x)));
    if (name == "bfi") return lanewise<F, F, F, Bits, Bits>([](auto... all) { return insert_field(all...); });
    return nullptr;
}

// A double holds the quotient of two 32-bit integers closely enough, and divides as a vector.
template <class T>
T quotient(T x, T y) {
    if constexpr (sizeof x == 4) return y ? T(double(x) / double(y ? y : 1)) : T(-1);
    else return !y ? T(-1) : std::is_signed_v<T> && y == T(-1) ? -x : x / y;
}

template <class F>
Handler choose_by_sign(const Statement &one) {
    const std::string &name = one.name();
    if (name == "mul" && one.has("hi") && one.types[0].bits == 16) return lanewise<F, F, F>(RULE2(x * y >> 16));
    if (name == "mul" && one.has("hi")) return lanewise<F, F, F>(RULE2(high_product(x, y)));
    if (name == "div") return lanewise<F, F, F>(RULE2(quotient(x, y)));
    if (name == "rem") return lanewise<F, F, F>(RULE2(x - quotient(x, y) * y));
    if (name == "min") return lanewise<F, F, F>(RULE2(x < y ? x : y));
    if (name == "max") return lanewise<F, F, F>(RULE2(x < y ? y : x));
    if (name == "abs") return lanewise<F, F>(RULE1(x > 0 ? x : -x));
    if (name == "shr") return lanewise<F, F, Bits>(RULE2(shift_right(x, y)));
    if (name == "bfe") return lanewise<F, F, Bits, Bits>(RULE3(extract_field(x, y, z)));
    return nullptr;
}

// Most of a kernel's 64-bit arithmetic is this, which needs no interleaving of the halves.
inline void add_wide(Warp &warp, const Instruction &now) {
    const Plane *x = &warp.plane(now, 1), *y = &warp.plane(now, 2);
    Plane low, high, *sum = &warp.plane(now, 0);
    EACH(lane, LANES) {
        low[lane] = x[0][lane] + y[0][lane];
        high[lane] = x[1][lane] + y[1][lane] + (low[lane] < x[0][lane]);
    }
    warp.set(sum[0], low);
    warp.set(sum[1], high);
}

inline Handler choose_integer(const Statement &one) {
    Type type = one.types[0];
    if (one.has("cc") || one.has("sat") || type.paired) return nullptr;
    if (one.name() == "add" && type.bits == 64) return add_wide;
    if (one.has("wide"))
        return type.kind == Type::SIGNED ? choose_wide<Narrow<i32>>(one) : choose_wide<Narrow<u32>>(one);
    if (one.name() == "prmt" && one.words.size() == 2)
        return lanewise<Bits, Bits, Bits, Bits>(RULE3(permute_bytes(x, y, z)));
    if (one.name() == "lop3")
        return lanewise<Bits, Bits, Bits, Bits, Bits>([](auto... all) { return look_up_bits(all...); });
    if (one.name() == "shf" && one.has("wrap") && one.has("l"))
        return lanewise<Bits, Bits, Bits, Bits>(RULE3((u64(y) << 32 | x) << (z & 31) >> 32));
    if (one.name() == "shf" && one.has("wrap"))
        return lanewise<Bits, Bits, Bits, Bits>(RULE3((u64(y) << 32 | x) >> (z & 31)));
    if (Handler handler = type.bits == 64 ? choose_signless<Wide<u64>>(one) : choose_signless<Bits>(one))
        return handler;
    return by_integer(type, [&]<class F>(F) { return choose_by_sign<F>(one); });
}
