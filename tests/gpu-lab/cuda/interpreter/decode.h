// Chooses how a statement is carried out, and refuses one that is unknown or that the card lacks.
#pragma once
#include "../settings.h"
#include "comparisons.h"
#include "conversions.h"
#include "exchanges.h"
#include "integers.h"
#include "matrices.h"

// The first compute capability that has an instruction, by the PTX manual.
inline int first_arch(const Statement &one) {
    const std::string &name = one.name();
    if (one.has("bf16") || one.has("bf16x2")) {
        bool is_with_single = std::ranges::any_of(one.types, [](Type type) { return type.bits == 32; });
        bool is_early = name == "fma" || name == "min" || name == "max" || name == "neg" || name == "abs";
        return is_early || is_with_single || name == "wmma" ? 80 : 90;
    }
    if (name == "cp" || one.has("m16n8k16") || (name == "cvt" && one.has("f16x2"))) return 80;
    if ((name == "min" || name == "max") && (one.has("f16") || one.has("f16x2") || one.has("NaN"))) return 80;
    return name == "ldmatrix" || name == "tanh" || one.has("m16n8k8") ? 75 : name == "wmma" ? 70 : 0;
}

inline Flow flow_of(const Statement &one) {
    const std::string &name = one.name();
    if (name == "bra") return Flow::BRANCH;
    if (name == "ret" || name == "exit") return Flow::EXIT;
    if (name == "shfl" || name == "vote" || (name == "bar" && one.has("warp"))) return Flow::MEMBERS;
    if (name == "mma" || name == "wmma" || name == "ldmatrix") return Flow::ALIGNED;
    return name == "bar" ? Flow::BARRIER : Flow::PLAIN;
}

inline void do_nothing(Warp &, const Instruction &) {}

inline Handler choose_handler(const Statement &one, Instruction &decoded) {
    const std::string &name = one.name();
    if (name == "bra" || name == "ret" || name == "exit" || name == "membar" || name == "fence") return do_nothing;
    if (name == "bar") return one.has("sync") && one.operands.size() == 1 ? do_nothing : nullptr;
    if (name == "trap") return [](Warp &, const Instruction &) { throw Fault("a trap"); };
    if (name == "cp") return choose_async_copy(one, decoded);
    if (one.types.empty()) return nullptr;
    if (name == "ld" || name == "st") return choose_transfer(one);
    if (name == "mov" || name == "selp") return choose_move(one);
    if (name == "cvt") return choose_conversion(one, decoded);
    if (name == "cvta") return choose_address_conversion(one);
    if (name == "setp") return choose_comparison(one);
    if (name == "shfl") return choose_shuffle(one);
    if (name == "vote") return choose_vote(one);
    if (name == "activemask") return tell_active;
    if (name == "mma") return choose_mma(one, decoded);
    if (name == "wmma") return choose_wmma(one, decoded);
    if (name == "ldmatrix") return choose_ldmatrix(one);
    return one.types[0].is_float() ? choose_float(one) : choose_integer(one);
}

// All of an instruction but its operands' places.
inline Instruction decode(const Statement &one) {
    if (first_arch(one) > settings::ARCH)
        throw Fault("sm_" + std::to_string(settings::ARCH) + " lacks `" + one.text + "`");
    Instruction decoded;
    decoded.detail = one.target;
    decoded.flow = flow_of(one);
    decoded.is_shared = one.has("shared");
    decoded.count = one.operands.size();
    decoded.results = one.results;
    decoded.is_guard_inverted = one.is_guard_inverted;
    if (!one.types.empty()) {
        decoded.type = one.types.front();
        decoded.source = one.types.back();
    }
    for (size_t i = 0; i < 2 && one.results + i < one.operands.size(); i++) {
        decoded.offsets[i] = one.operands[one.results + i].offset;
        if (decoded.offsets[i] != one.operands[one.results + i].offset) one.refuse();
    }
    decoded.run = choose_handler(one, decoded);
    if (!decoded.run) one.refuse();
    return decoded;
}
