// Turns a rule for one lane into a handler for a whole warp, in loops that the compiler vectorises.
//
// A format reads an operand's planes as values, or writes values to them.
#pragma once
#include <immintrin.h>

#include <utility>

#include "warp.h"

template <class T, int Count = LANES>
struct alignas(64) Values : std::array<T, Count> {};

// 32 bits as they are: f32, a predicate, or a count of bits.
template <class T>
struct Word {
    using All = Values<T>;
    static const All &read(const Plane *from, Type) { return *(const All *)from; }
    static void write(Warp &warp, Plane *to, const All &values, Type) { warp.set(*to, *(const Plane *)&values); }
};

// An integer of up to 32 bits.
template <class T>
struct Narrow {
    using All = Values<T>;
    static All read(const Plane *from, Type type) {
        All values;
        int spare = std::max(32 - type.bits, 0);
        EACH(lane, LANES) values[lane] = T((*from)[lane] << spare) >> spare;
        return values;
    }
    static void write(Warp &warp, Plane *to, const All &values, Type type) {
        Word<T>::write(warp, to, read((const Plane *)&values, type), type);
    }
};

template <class T>
struct Wide {
    using All = Values<T>;
    static All read(const Plane *from, Type) {
        All values;
        EACH(lane, LANES) values[lane] = std::bit_cast<T>(from[0][lane] | u64(from[1][lane]) << 32);
        return values;
    }
    static void write(Warp &warp, Plane *to, const All &values, Type) {
        Plane low, high;
        EACH(lane, LANES) {
            low[lane] = std::bit_cast<u64>(values[lane]);
            high[lane] = std::bit_cast<u64>(values[lane]) >> 32;
        }
        warp.set(to[0], low);
        warp.set(to[1], high);
    }
};

// Two f16 or bf16 in each lane. An instruction on one leaves rubbish in the upper half.
struct Halves {
    using All = Values<float, 2 * LANES>;
    static All read(const Plane *from, Type type) {
        All values;
        auto *halves = (const u16 *)from;
        if (type.kind == Type::BFLOAT) {
            EACH(i, 2 * LANES) values[i] = from_bf16(halves[i]);
        } else {
            for (int i = 0; i < 2 * LANES; i += 8) *(__m256 *)&values[i] = _mm256_cvtph_ps(*(__m128i *)&halves[i]);
        }
        return values;
    }
    static void write(Warp &warp, Plane *to, const All &values, Type type) {
        Plane packed;
        auto *halves = (u16 *)&packed;
        if (type.kind == Type::BFLOAT) {
            EACH(i, 2 * LANES) halves[i] = to_bf16(values[i]);
        } else {
            for (int i = 0; i < 2 * LANES; i += 8) *(__m128i *)&halves[i] = _mm256_cvtps_ph(*(__m256 *)&values[i], 0);
        }
        warp.set(*to, packed);
    }
};

// One f16 or bf16 in each lane.
struct Half {
    using All = Values<float>;
    static All read(const Plane *from, Type type) {
        All values;
        auto both = Halves::read(from, type);
        EACH(lane, LANES) values[lane] = both[2 * lane];
        return values;
    }
    static void write(Warp &warp, Plane *to, const All &values, Type type) {
        Halves::All both;
        EACH(lane, LANES) both[2 * lane] = values[lane], both[2 * lane + 1] = 0;
        Halves::write(warp, to, both, type);
    }
};

using Bits = Word<u32>;
using Single = Word<float>;
using Double = Wide<double>;

// The handler that sets the first operand to `Rule` of the others.
template <class Out, class... In, class Rule>
Handler lanewise(Rule) {
    return [](Warp &warp, const Instruction &now) {
        typename Out::All results;
        auto apply = [&](const auto &...inputs) {
            EACH(i, int(results.size())) results[i] = Rule()(inputs[i]...);
        };
        [&]<size_t... Index>(std::index_sequence<Index...>) {
            apply(In::read(&warp.plane(now, 1 + Index), now.source)...);
        }(std::index_sequence_for<In...>());
        Out::write(warp, &warp.plane(now, 0), results, now.type);
    };
}

#define RULE1(value) [](auto x) { return value; }
#define RULE2(value) [](auto x, auto y) { return value; }
#define RULE3(value) [](auto x, auto y, auto z) { return value; }

// Calls `choose` with the format of an integer type.
Handler by_integer(Type type, auto choose) {
    if (type.bits == 64) return type.kind == Type::SIGNED ? choose(Wide<i64>()) : choose(Wide<u64>());
    return type.kind == Type::SIGNED ? choose(Narrow<i32>()) : choose(Narrow<u32>());
}

// Calls `choose` with the format of a floating-point type.
template <class Sixteen = Half>
Handler by_float(Type type, auto choose) {
    return type.bits == 64 ? choose(Double()) : type.bits == 32 ? choose(Single()) : choose(Sixteen());
}
