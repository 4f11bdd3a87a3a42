// `setp`.
#pragma once
#include "lanewise.h"

template <class F>
Handler choose_ordered(const std::string &how) {
    if (how == "eq") return lanewise<Bits, F, F>(RULE2(x == y));
    if (how == "ne") return lanewise<Bits, F, F>(RULE2((x < y) | (x > y)));
    if (how == "lt" || how == "lo") return lanewise<Bits, F, F>(RULE2(x < y));
    if (how == "le" || how == "ls") return lanewise<Bits, F, F>(RULE2(x <= y));
    if (how == "gt" || how == "hi") return lanewise<Bits, F, F>(RULE2(x > y));
    if (how == "ge" || how == "hs") return lanewise<Bits, F, F>(RULE2(x >= y));
    return nullptr;
}

template <class F>
Handler choose_unordered(const std::string &how) {
    if (how == "equ") return lanewise<Bits, F, F>(RULE2(!((x < y) | (x > y))));
    if (how == "neu") return lanewise<Bits, F, F>(RULE2(x != y));
    if (how == "ltu") return lanewise<Bits, F, F>(RULE2(!(x >= y)));
    if (how == "leu") return lanewise<Bits, F, F>(RULE2(!(x > y)));
    if (how == "gtu") return lanewise<Bits, F, F>(RULE2(!(x <= y)));
    if (how == "geu") return lanewise<Bits, F, F>(RULE2(!(x < y)));
    if (how == "num") return lanewise<Bits, F, F>(RULE2((x == x) & (y == y)));
    if (how == "nan") return lanewise<Bits, F, F>(RULE2((x != x) | (y != y)));
    return choose_ordered<F>(how);
}

inline Handler choose_comparison(const Statement &one) {
    Type type = one.types[0];
    if (one.operands.size() != 3 || type.paired) return nullptr;
    if (type.is_float()) return by_float(type, [&]<class F>(F) { return choose_unordered<F>(one.words[1]); });
    return by_integer(type, [&]<class F>(F) { return choose_ordered<F>(one.words[1]); });
}
