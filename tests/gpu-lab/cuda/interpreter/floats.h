// Arithmetic on floating-point numbers. Approximate instructions are as exact as the others.
#pragma once
#include <cmath>

#include "lanewise.h"

// As `fmin` and `fmax`, which the compiler does not vectorise.
auto least(auto x, auto y) { return (x < y) | (y != y) ? x : y; }
auto greatest(auto x, auto y) { return (x > y) | (y != y) ? x : y; }

inline float flushed(float x) { return std::abs(x) < 0x1p-126f ? 0 : x; }

inline float round_down(double x) {
    float near = x;
    return std::bit_cast<float>(std::bit_cast<i32>(near) + (near <= x ? 0 : x > 0 ? -1 : 1));
}

inline float round_inward(double x) { return std::copysign(round_down(std::abs(x)), x); }

// The roundings that CUDA's library uses within `expf` and its kin.
inline Handler choose_directed(const Statement &one) {
    using F = Single;
    const std::string &name = one.name();
    if (one.types[0].bits != 32 || one.has("rp")) return nullptr;
    if (one.has("rm"))
        return name == "fma" ? lanewise<F, F, F, F>(RULE3(round_down(double(x) * y + z))) : nullptr;
    if (name == "fma") return lanewise<F, F, F, F>(RULE3(round_inward(double(x) * y + z)));
    if (name == "add") return lanewise<F, F, F>(RULE2(round_inward(double(x) + y)));
    if (name == "mul") return lanewise<F, F, F>(RULE2(round_inward(double(x) * y)));
    return nullptr;
}

template <class F>
Handler choose_float_in(const Statement &one) {
    const std::string &name = one.name();
    if (name == "add") return lanewise<F, F, F>(RULE2(x + y));
    if (name == "sub") return lanewise<F, F, F>(RULE2(x - y));
    if (name == "mul") return lanewise<F, F, F>(RULE2(x * y));
    if (name == "div") return lanewise<F, F, F>(RULE2(x / y));
    if (name == "fma") return lanewise<F, F, F, F>(RULE3(std::fma(x, y, z)));
    if (one.has("NaN")) {
        if (one.operands.size() != 3) return nullptr;
        if (name == "min") return lanewise<F, F, F>(RULE2((x < y) | (x != x) ? x : y));
        if (name == "max") return lanewise<F, F, F>(RULE2((x > y) | (x != x) ? x : y));
        return nullptr;
    }
    if (name == "min" && one.operands.size() == 3) return lanewise<F, F, F>(RULE2(least(x, y)));
    if (name == "max" && one.operands.size() == 3) return lanewise<F, F, F>(RULE2(greatest(x, y)));
    if (name == "neg") return lanewise<F, F>(RULE1(-x));
    if (name == "abs") return lanewise<F, F>(RULE1(std::abs(x)));
    if (name == "copysign") return lanewise<F, F, F>(RULE2(std::copysign(y, x)));
    if (name == "rcp") return lanewise<F, F>(RULE1(1 / x));
    if (name == "sqrt") return lanewise<F, F>(RULE1(std::sqrt(x)));
    if (name == "rsqrt") return lanewise<F, F>(RULE1(1 / std::sqrt(x)));
    if (name == "ex2" && one.has("ftz")) return lanewise<F, F>(RULE1(flushed(std::exp2(x))));
    if (name == "ex2") return lanewise<F, F>(RULE1(std::exp2(x)));
    if (name == "lg2") return lanewise<F, F>(RULE1(std::log2(x)));
    if (name == "sin") return lanewise<F, F>(RULE1(std::sin(x)));
    if (name == "cos") return lanewise<F, F>(RULE1(std::cos(x)));
    if (name == "tanh") return lanewise<F, F>(RULE1(std::tanh(x)));
    return nullptr;
}

inline Handler choose_float(const Statement &one) {
    if (one.has("sat") || one.has("relu") || one.has("xorsign")) return nullptr;
    if (one.has("rm") || one.has("rp") || one.has("rz")) return choose_directed(one);
    return by_float<Halves>(one.types[0], [&]<class F>(F) { return choose_float_in<F>(one); });
}
