// What lanes tell each other: shuffles and votes.
#pragma once
#include "lanewise.h"

enum Shuffle { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BUTTERFLY, SHUFFLE_INDEX };

// A lane that takes no part gives a NaN.
template <Shuffle Kind>
void shuffle(Warp &warp, const Instruction &now) {
    const Plane &values = warp.plane(now, now.results);
    const Plane &steps = warp.plane(now, now.results + 1), &limits = warp.plane(now, now.results + 2);
    Plane taken, valid;
    EACH(lane, LANES) {
        int by = steps[lane] & 31, segment = limits[lane] >> 8 & 31;
        int bound = (lane & segment) | (limits[lane] & 31 & ~segment);
        int from = Kind == SHUFFLE_UP          ? lane - by
                   : Kind == SHUFFLE_DOWN      ? lane + by
                   : Kind == SHUFFLE_BUTTERFLY ? lane ^ by
                                               : (lane & segment) | (by & ~segment);
        valid[lane] = Kind == SHUFFLE_UP ? from >= bound : from <= bound;
        from = valid[lane] ? from : lane;
        taken[lane] = values[from] | ((warp.active >> from & 1) - 1);
    }
    warp.set(warp.plane(now, 0), taken);
    if (now.results == 2) warp.set(warp.plane(now, 1), valid);
}

inline Handler choose_shuffle(const Statement &one) {
    if (one.has("up")) return shuffle<SHUFFLE_UP>;
    if (one.has("down")) return shuffle<SHUFFLE_DOWN>;
    return one.has("bfly") ? shuffle<SHUFFLE_BUTTERFLY> : shuffle<SHUFFLE_INDEX>;
}

inline void tell_all(Warp &warp, const Instruction &now, u32 value) {
    Plane values;
    values.fill(value);
    warp.set(warp.plane(now, 0), values);
}

inline void tell_active(Warp &warp, const Instruction &now) { tell_all(warp, now, warp.active); }

// `Rule` takes the lanes that say yes, and those that vote.
template <class Rule>
Handler vote(Rule) {
    return [](Warp &warp, const Instruction &now) {
        tell_all(warp, now, Rule()(warp.plane(now, 1).lowest_bits() & warp.active, warp.active));
    };
}

inline Handler choose_vote(const Statement &one) {
    if (one.has("all")) return vote(RULE2(x == y));
    if (one.has("any")) return vote(RULE2((x & y) != 0));
    return one.has("uni") ? vote(RULE2(!x || x == y)) : vote(RULE2(x & y));
}
