// The stand-in's settings, which docs/gpu-lab.md explains.
#pragma once
#include <cstdlib>
#include <string>

namespace settings {
inline std::string text(const char *name) { return getenv(name) ? getenv(name) : ""; }
inline long number(const char *name, long otherwise) { return text(name).empty() ? otherwise : atol(getenv(name)); }

inline const int ARCH = number("GPU_LAB_ARCH", 86);
inline const int SMS = number("GPU_LAB_SMS", 28);
inline const size_t MEMORY = number("GPU_LAB_MIB", 24576) << 20;
inline const bool CUBLAS = number("GPU_LAB_CUBLAS", 1);
inline const std::string KEEP = text("GPU_LAB_KEEP");
inline const bool SKIP = number("GPU_LAB_SKIP", 0);
inline const size_t SKIP_AFTER = number("GPU_LAB_SKIP_AFTER_MIB", 1l << 40) << 20;
inline const std::string DROP = text("GPU_LAB_DROP"), DROP_IN = text("GPU_LAB_DROP_IN");

// The most shared memory that one block may ask for.
inline const int SHARED_BYTES =
    (ARCH < 70 ? 48 : ARCH == 70 ? 96 : ARCH == 75 ? 64 : ARCH == 80 ? 163 : ARCH == 90 ? 227 : 99) << 10;

// Whether the `nth` of a kernel's instructions of this kind is to be left out.
inline bool drops(const std::string &kind, const std::string &kernel, int nth) {
    return kernel.starts_with(DROP_IN) && (DROP == kind || DROP == kind + ":" + std::to_string(nth));
}
}  // namespace settings
