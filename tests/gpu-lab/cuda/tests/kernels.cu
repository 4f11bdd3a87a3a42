// The kernels of cases.py, which picks one by defining its name.
#include <cuda_fp16.h>
#include <mma.h>

#define KERNEL extern "C" __global__ void kernel
extern __shared__ __align__(128) unsigned char shared[];

__device__ unsigned in_shared(const void *place) { return __cvta_generic_to_shared(place); }

#ifdef DOUBLE
KERNEL(float *values) { values[threadIdx.x] *= 2; }
#endif

// Reverses 512 numbers through two groups of copies, of which the second reads half of each line.
#ifdef STAGED
KERNEL(const float *source, float *out) {
    float *cells = (float *)shared;
    for (int group = 0; group < 2; group++) {
        int at = 256 * group + 4 * threadIdx.x;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(cells + at)), "l"(source + at),
                     "r"(16 >> group) : "memory");
        asm volatile("cp.async.commit_group;");
    }
#if defined RIGHT
    asm volatile("cp.async.wait_group 0;" ::: "memory");
#elif defined SHORT_WAIT
    asm volatile("cp.async.wait_group 1;" ::: "memory");
#endif
    __syncthreads();
#ifdef BARRIER_FIRST
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    for (int at = threadIdx.x; at < 512; at += 64) out[at] = cells[511 - at];
}
#endif

// Adds A B to `out`. All three lie row by row.
#ifdef MMA
KERNEL(const half *a, const half *b, float *out) {
    half *cells = (half *)shared;
    int lane = threadIdx.x, line = lane % 16 * 16 + lane / 16 * 8;
    *(uint4 *)(cells + line) = *(const uint4 *)(a + line);
    *(uint4 *)(cells + 256 + line) = *(const uint4 *)(b + line);
    __syncwarp();
    unsigned x[4], y[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(in_shared(cells + line)) : "memory");
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(y[0]), "=r"(y[1]), "=r"(y[2]), "=r"(y[3]) : "r"(in_shared(cells + 256 + line)) : "memory");
    for (int side = 0; side < 2; side++) {
        float *sums = out + lane / 4 * 16 + 8 * side + lane % 4 * 2;
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[128]), "+f"(sums[129])
            : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[2 * side]), "r"(y[2 * side + 1]));
    }
}
#endif

// The same, but that B and `out` lie column by column.
#ifdef WMMA
using namespace nvcuda::wmma;
KERNEL(const half *a, const half *b, float *out) {
    fragment<matrix_a, 16, 16, 16, half, row_major> x;
    fragment<matrix_b, 16, 16, 16, half, col_major> y;
    fragment<accumulator, 16, 16, 16, float> sums;
    load_matrix_sync(x, a, 16);
    load_matrix_sync(y, b, 16);
    load_matrix_sync(sums, out, 16, mem_col_major);
    mma_sync(sums, x, y, sums);
    store_matrix_sync(out, sums, 16, mem_col_major);
}
#endif

// Shuffles, a vote, lanes that part ways, and CUDA's own functions.
#ifdef LANES
KERNEL(float *out) {
    int lane = threadIdx.x, sum = lane, steps = 0;
    for (int by = 1; by < 32; by *= 2) sum += __shfl_xor_sync(~0u, sum, by);
    for (int n = lane % 8 + 1; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    out[lane] = sum;
    out[32 + lane] = __popc(__ballot_sync(~0u, lane % 3 == 0));
    out[64 + lane] = steps;
    out[96 + lane] = expf(lane - 16) + sinf(lane);
}
#endif
