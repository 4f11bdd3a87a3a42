// Takes a warp through a kernel's instructions. Where its lanes part ways, those that are furthest
// behind go first, which brings them together again.
#pragma once
#include "warp.h"

class Scheduler {
    // Lanes that are at the same instruction.
    struct Group {
        int at;
        u32 lanes;
        bool is_waiting;
    };
    std::vector<Group> groups;
    u32 live = 0;

    void park(int at, u32 lanes, bool is_waiting) {
        if (!lanes) return;
        auto place = std::ranges::find_if(groups, [&](const Group &group) { return group.at >= at; });
        if (place != groups.end() && place->at == at) *place = {at, place->lanes | lanes, false};
        else groups.insert(place, {at, lanes, is_waiting});
    }

    // The lanes that must all be at an instruction before it is carried out.
    u32 needed_for(const Instruction &now, u32 lanes) {
        if (now.flow == Flow::MEMBERS) return warp.plane(now, now.count - 1)[std::countr_zero(lanes)] & live;
        return live;
    }

    // Runs one group until it meets another, waits or ends. Returns whether it has passed a barrier.
    bool run(const Instruction *code, int at, u32 lanes, int next) {
        while (lanes && at < next) {
            const Instruction &now = code[latest = at];
            u32 active = lanes;
            if (now.guard >= 0) active &= warp.planes[now.guard].lowest_bits() ^ -u32(now.is_guard_inverted);
            warp.active = active;
            steps++;
            at++;
            if (!active) continue;
            if (now.flow == Flow::PLAIN) {
                now.run(warp, now);
            } else if (now.flow == Flow::BRANCH && active == lanes) {
                at = now.detail;
            } else if (now.flow == Flow::BRANCH) {
                park(now.detail, active, false);
                lanes &= ~active;
                break;
            } else if (now.flow == Flow::EXIT) {
                live &= ~active;
                lanes &= ~active;
                for (Group &group : groups) group.is_waiting = false;
            } else if (needed_for(now, active) & ~lanes) {
                park(at - 1, lanes, true);
                return false;
            } else if (now.flow == Flow::BARRIER) {
                if (active != lanes) throw Fault("a barrier that only some lanes of a warp take");
                park(at, lanes, false);
                return true;
            } else {
                if (now.flow == Flow::ALIGNED && active != ALL_LANES) throw Fault("not all 32 lanes take part");
                now.run(warp, now);
            }
        }
        park(at, lanes, false);
        return false;
    }

  public:
    Warp warp;
    int latest = 0;  // The instruction that was last begun.
    u64 steps = 0;

    void start(u32 lanes) {
        live = lanes;
        groups = {{0, lanes, false}};
        warp.copies.clear();
    }

    // Runs to the next barrier, or to the end. Returns whether there is more to do.
    bool advance(const Instruction *code) {
        auto is_ready = [](const Group &group) { return !group.is_waiting; };
        while (live) {
            auto first = std::ranges::find_if(groups, is_ready);
            if (first == groups.end()) throw Fault("a warp that waits in two places");
            Group group = *first;
            auto second = groups.erase(first);
            if (run(code, group.at, group.lanes, second == groups.end() ? INT32_MAX : second->at)) return true;
        }
        return false;
    }
};
