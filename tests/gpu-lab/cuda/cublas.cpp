// A stand-in for `libcublasLt.so`: plain products in f16, bf16 and f32, summed in f32, that queue on
// a stream of the stand-in driver. Matrices lie column by column.
#include <immintrin.h>
#include <library_types.h>

#include "settings.h"
#include "work.h"

namespace {
// The numbers of cublas_api.h and cublasLt.h, which come only with the real library.
enum Status { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum { COMPUTE_32F = 68 };
enum { TRANSA = 3, TRANSB = 4 };

constexpr double NOMINAL_FLOPS = 25e12;

struct Plan {
    bool transposes_a = false, transposes_b = false;
};

struct Layout {
    cudaDataType type;
    u64 rows, columns, pitch;
};

struct Matrix : Layout {
    const void *start;
    bool is_transposed = false;

    u64 height() const { return is_transposed ? columns : rows; }
    u64 width() const { return is_transposed ? rows : columns; }
    u64 cell_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    Range range() const { return Range::of(start, ((columns - 1) * pitch + rows) * cell_bytes()); }

    void add_columns_to(std::vector<Range> &ranges) const {
        if (pitch == rows) return ranges.push_back(range());
        for (u64 column = 0; column < columns; column++)
            ranges.push_back(Range::of((const u8 *)start + column * pitch * cell_bytes(), rows * cell_bytes()));
    }

    float get(u64 row, u64 column) const {
        u64 at = is_transposed ? row * pitch + column : column * pitch + row;
        if (type == CUDA_R_32F) return ((const float *)start)[at];
        return type == CUDA_R_16F ? _cvtsh_ss(((const u16 *)start)[at]) : from_bf16(((const u16 *)start)[at]);
    }

    void set(u64 row, u64 column, float value) const {
        u64 at = column * pitch + row;
        if (type == CUDA_R_32F) ((float *)start)[at] = value;
        else ((u16 *)start)[at] = type == CUDA_R_16F ? _cvtss_sh(value, 0) : to_bf16(value);
    }
};

// D = alpha A B + beta C
struct Product {
    Matrix a, b, c, d;
    float alpha, beta;
    Range workspace;

    Footprint operator()() const {
        u64 m = d.rows, n = d.columns, depth = a.width();
        // The real library may use any of its workspace.
        std::fill_n((u8 *)workspace.start, std::min<u64>(workspace.size(), 1 << 20), 0xFF);
        std::vector<float> left(m * depth), sums(m);
        for (u64 k = 0; k < depth; k++)
            for (u64 row = 0; row < m; row++) left[k * m + row] = a.get(row, k);
        for (u64 column = 0; column < n; column++) {
            std::ranges::fill(sums, 0);
            for (u64 k = 0; k < depth; k++) {
                float factor = b.get(k, column);
                for (u64 row = 0; row < m; row++) sums[row] += left[k * m + row] * factor;
            }
            for (u64 row = 0; row < m; row++)
                d.set(row, column, alpha * sums[row] + (beta ? beta * c.get(row, column) : 0));
        }
        Footprint footprint = {{}, {workspace}, 2.0 * m * n * depth / NOMINAL_FLOPS};
        a.add_columns_to(footprint.read);
        b.add_columns_to(footprint.read);
        if (beta) c.add_columns_to(footprint.read);
        d.add_columns_to(footprint.written);
        return footprint;
    }

    // Why the real library would refuse it or get it wrong, if it would.
    const char *flaw() const {
        if (a.height() != d.rows || b.width() != d.columns || a.width() != b.height())
            return "shapes that do not agree";
        if (c.rows != d.rows || c.columns != d.columns || c.type != d.type) return "a C that is unlike D";
        if (a.type != b.type || (d.type != a.type && d.type != CUDA_R_32F)) return "types that do not go together";
        for (const Matrix &one : {a, b, c, d}) {
            if (!one.rows || !one.columns || one.pitch < one.rows) return "an impossible layout";
            if (u64(one.start) % 16) return "a matrix that is not aligned to 16 bytes";
            if (one.range().meets(workspace)) return "a matrix in the workspace";
        }
        if (workspace.start % 256) return "a workspace that is not aligned to 256 bytes";
        if (d.range().meets(a.range()) || d.range().meets(b.range())) return "a result on top of a factor";
        bool is_in_place = c.start == d.start && c.pitch == d.pitch;
        return beta && !is_in_place && c.range().meets(d.range()) ? "a C that overlaps D" : nullptr;
    }
};

Status refuse(Status status, const char *why) {
    fprintf(stderr, "gpu-lab: cuBLASLt: %s\n", why);
    return status;
}

Status destroy(auto *thing) {
    delete thing;
    return SUCCESS;
}
}  // namespace

extern "C" {
Status cublasLtCreate(char **out) {
    *out = settings::CUBLAS ? new char : nullptr;
    return *out ? SUCCESS : NOT_INITIALIZED;
}

Status cublasLtDestroy(char *handle) { return destroy(handle); }
Status cublasLtMatmulDescDestroy(Plan *plan) { return destroy(plan); }
Status cublasLtMatrixLayoutDestroy(Layout *layout) { return destroy(layout); }
size_t cublasLtGetVersion() { return 120800; }

Status cublasLtMatmulDescCreate(Plan **out, int computation, cudaDataType scale) {
    if (computation != COMPUTE_32F || scale != CUDA_R_32F) return refuse(NOT_SUPPORTED, "sums that are not in f32");
    *out = new Plan;
    return SUCCESS;
}

Status cublasLtMatmulDescSetAttribute(Plan *plan, int which, const i32 *value, size_t size) {
    if (which != TRANSA && which != TRANSB) return refuse(NOT_SUPPORTED, "an attribute that the stand-in lacks");
    if (size != sizeof *value) return refuse(INVALID_VALUE, "an attribute of the wrong size");
    (which == TRANSA ? plan->transposes_a : plan->transposes_b) = *value;
    return SUCCESS;
}

Status cublasLtMatrixLayoutCreate(Layout **out, cudaDataType type, u64 rows, u64 columns, i64 pitch) {
    if (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF)
        return refuse(NOT_SUPPORTED, "a type that the stand-in lacks");
    *out = new Layout{type, rows, columns, u64(pitch)};
    return SUCCESS;
}

Status cublasLtMatmul(char *handle, const Plan *plan, const float *alpha, const void *a, const Layout *a_layout,
                      const void *b, const Layout *b_layout, const float *beta, const void *c, const Layout *c_layout,
                      void *d, const Layout *d_layout, const void *algorithm, void *workspace, size_t workspace_bytes,
                      void *stream) {
    if (!handle) return refuse(NOT_INITIALIZED, "no handle");
    if (algorithm) return refuse(NOT_SUPPORTED, "a chosen algorithm, which the stand-in lacks");
    if (a_layout->type == CUDA_R_16BF && settings::ARCH < 80) return refuse(NOT_SUPPORTED, "bf16 before sm_80");
    Product product = {
        {*a_layout, a, plan->transposes_a}, {*b_layout, b, plan->transposes_b}, {*c_layout, c}, {*d_layout, d},
        *alpha, *beta, Range::of(workspace, workspace_bytes)};
    if (const char *flaw = product.flaw()) return refuse(INVALID_VALUE, flaw);
    std::vector<Range> operands = {product.a.range(), product.b.range(), product.d.range(), product.workspace};
    if (*beta) operands.push_back(product.c.range());
    return gpuLabQueue(stream, {"cublasLtMatmul", product}, operands) ? EXECUTION_FAILED : SUCCESS;
}
}
