// Gives each of a kernel's operands its place among a warp's planes.
//
// PTX names thousands of registers. Those that live within one basic block take turns in a few
// planes, which keeps a warp in the processor's cache.
#pragma once
#include <unordered_map>

#include "ptx.h"

class Registers {
    struct Use {
        int block;
        size_t last;
        bool is_brief;
        int place = -1;
    };
    std::unordered_map<std::string, Use> uses;
    std::vector<int> vacant[2];  // Places of one plane, and of two.

    static bool is_wide(const Operand &operand) { return operand.bits == 64 || operand.bits == 0; }

  public:
    int planes = 0;
    std::map<std::string, int> given;  // Numbers, symbols and special registers.

    explicit Registers(const std::vector<Statement> &statements) {
        int block = 0;
        for (size_t at = 0; at < statements.size(); at++) {
            const Statement &one = statements[at];
            block += one.is_jumped_to;
            auto note = [&](const Operand &operand, bool is_set) {
                Use &use = uses.try_emplace(operand.name, Use{block, at, is_set && operand.bits}).first->second;
                use.is_brief &= use.block == block;
                use.last = at;
            };
            if (one.guard.bits) note(one.guard, false);
            for (size_t i = one.operands.size(); i--;) note(one.operands[i], i < one.results && !one.guard.bits);
        }
    }

    int place(const Operand &operand) {
        Use &use = uses.at(operand.name);
        if (use.place >= 0) return use.place;
        auto &spare = vacant[is_wide(operand)];
        if (use.is_brief && !spare.empty()) {
            use.place = spare.back();
            spare.pop_back();
        } else {
            use.place = planes;
            planes += 1 + is_wide(operand);
        }
        if (!operand.bits) given[operand.name] = use.place;
        return use.place;
    }

    // Frees an operand's place, if the statement with this number is the last to need it.
    void leave(const Operand &operand, size_t at) {
        Use &use = uses.at(operand.name);
        if (!use.is_brief || use.last != at) return;
        use.is_brief = false;
        vacant[is_wide(operand)].push_back(use.place);
    }
};
