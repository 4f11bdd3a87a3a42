// The tensor cores' instructions, for f16 and bf16 with sums in f32: `mma`, `ldmatrix` and `wmma`.
//
// In the layouts of `mma` and `ldmatrix`, a plane read as 64 halves is an 8 x 8 matrix, row by row.
#pragma once
#include "lanewise.h"
#include "transfers.h"

typedef float Eight __attribute__((vector_size(32)));

template <class T>
[[gnu::always_inline]] inline void transpose(const T *__restrict from, T *__restrict to, int rows, int columns) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) to[column * rows + row] = from[row * columns + column];
}

// Transposes a plane's 8 x 8 halves.
inline Plane turned(const Plane &plane) {
    auto *rows = (const __m128i *)&plane;
    __m128i pairs[8], fours[8];
    Plane result;
    for (int i = 0; i < 4; i++) {
        pairs[i] = _mm_unpacklo_epi16(rows[2 * i], rows[2 * i + 1]);
        pairs[i + 4] = _mm_unpackhi_epi16(rows[2 * i], rows[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        fours[i / 2 * 4 + i % 2] = _mm_unpacklo_epi32(pairs[2 * i], pairs[2 * i + 1]);
        fours[i / 2 * 4 + i % 2 + 2] = _mm_unpackhi_epi32(pairs[2 * i], pairs[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        ((__m128i *)&result)[2 * i] = _mm_unpacklo_epi64(fours[2 * i], fours[2 * i + 1]);
        ((__m128i *)&result)[2 * i + 1] = _mm_unpackhi_epi64(fours[2 * i], fours[2 * i + 1]);
    }
    return result;
}

inline Type factor_type(const Instruction &now) { return {now.detail & 1 ? Type::BFLOAT : Type::FLOAT, 16}; }

// `mma.m16n8k8` for one slice of depth, and `mma.m16n8k16` for two. The operands are D, A, B and C.
template <int Slices>
[[gnu::flatten]] void multiply(Warp &warp, const Instruction &now) {
    constexpr int A = 4, B = A + 2 * Slices, C = B + Slices;
    Halves::All b[Slices];
    for (int slice = 0; slice < Slices; slice++) {
        Plane by_depth = turned(warp.plane(now, B + slice));
        b[slice] = Halves::read(&by_depth, factor_type(now));
    }
    for (int half = 0; half < 2; half++) {
        Eight rows[8] = {};
        for (int slice = 0; slice < Slices; slice++) {
            auto a = Halves::read(&warp.plane(now, A + 2 * slice + half), factor_type(now));
            for (int k = 0; k < 8; k++)
#pragma GCC unroll 8
                for (int row = 0; row < 8; row++) rows[row] += a[8 * row + k] * ((Eight *)&b[slice])[k];
        }
        for (int odd = 0; odd < 2; odd++) {
            auto sums = Single::read(&warp.plane(now, C + 2 * half + odd), {});
            EACH(lane, LANES) sums[lane] += ((float *)rows)[2 * lane + odd];
            Single::write(warp, &warp.plane(now, 2 * half + odd), sums, {});
        }
    }
}

inline Handler choose_mma(const Statement &one, Instruction &decoded) {
    bool is_usual = one.types.size() == 4 && one.types[0].bits == 32 && one.types[1].bits == 16 &&
                    one.types[1].is_float() && one.words[4] == "row" && one.words[5] == "col";
    decoded.detail = one.has("bf16");
    if (is_usual && one.has("m16n8k16") && one.operands.size() == 14) return multiply<2>;
    return is_usual && one.has("m16n8k8") && one.operands.size() == 11 ? multiply<1> : nullptr;
}

template <bool Transposes>
[[gnu::flatten]] void load_matrices(Warp &warp, const Instruction &now) {
    const Block block = *warp.block;
    auto addresses = addresses_of(warp, now, now.results);
    Plane matrices[4];
    for (int row = 0; row < 8 * now.results; row++) {
        if (!is_shared(addresses[row])) fail("a matrix outside shared memory");
        memcpy((u8 *)matrices + 16 * row, read_at<16>(block, addresses[row]), 16);
    }
    for (int i = 0; i < now.results; i++) warp.plane(now, i) = Transposes ? turned(matrices[i]) : matrices[i];
}

inline Handler choose_ldmatrix(const Statement &one) {
    return !one.has("m8n8") ? nullptr : one.has("trans") ? load_matrices<true> : load_matrices<false>;
}

// The layout of a `wmma` fragment is the card's secret. Here its 16 x 16 cells run row by row through
// the planes, and start again if there are planes to spare.
template <class Cell>
struct Fragment {
    static constexpr int PLANES = 256 * sizeof(Cell) / sizeof(Plane), ROW_BYTES = 16 * sizeof(Cell);
    Plane planes[PLANES];

    Fragment in_order(bool is_by_columns) const {
        if (!is_by_columns) return *this;
        Fragment other;
        transpose((const Cell *)planes, (Cell *)other.planes, 16, 16);
        return other;
    }

    // Calls `act` with each 16 bytes of the cells, and their address.
    void each_line(Warp &warp, const Instruction &now, int operand, auto act) {
        u64 start = address_of(warp, now, operand, 0), pitch = warp.plane(now, now.count - 1)[0] * sizeof(Cell);
        if (start % 32 || pitch % 16) throw Fault("a misaligned fragment");
        if (std::ranges::count(warp.plane(now, operand), warp.plane(now, operand)[0]) != LANES)
            throw Fault("lanes that name different fragments");
        for (size_t at = 0; at < sizeof planes; at += 16)
            act((u8 *)planes + at, start + at / ROW_BYTES * pitch + at % ROW_BYTES);
    }

    [[gnu::flatten]] static void load(Warp &warp, const Instruction &now) {
        Fragment cells;
        cells.each_line(warp, now, now.results, [&](u8 *line, u64 address) {
            memcpy(line, read_at<16>(*warp.block, address), 16);
        });
        cells = cells.in_order(now.detail);
        for (int i = 0; i < now.results; i++) warp.plane(now, i) = cells.planes[i % PLANES];
    }

    [[gnu::flatten]] static void store(Warp &warp, const Instruction &now) {
        Fragment cells;
        for (int i = 0; i < PLANES; i++) cells.planes[i] = warp.plane(now, 1 + i);
        cells.in_order(now.detail).each_line(warp, now, 0, [&](u8 *line, u64 address) {
            write_at<16>(*warp.block, address, line);
        });
    }
};

[[gnu::flatten]] inline void multiply_fragments(Warp &warp, const Instruction &now) {
    int length = (now.count - 16) / 2;
    Halves::All a[4], b[4];
    for (int i = 0; i < 4; i++) {
        a[i] = Halves::read(&warp.plane(now, 8 + i), factor_type(now));
        b[i] = Halves::read(&warp.plane(now, 8 + length + i), factor_type(now));
    }
    for (int first = 0; first < 16; first += 4) {
        Eight sums[4][2];
        for (int i = 0; i < 2; i++)
            memcpy(sums[2 * i], &warp.plane(now, 8 + 2 * length + first / 2 + i), sizeof(Plane));
        for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++)
                sums[i / 2][i % 2] += a[first / 4][i / 2 * 16 + k] * ((Eight *)b)[2 * k + i % 2];
        for (int i = 0; i < 2; i++) memcpy(&warp.plane(now, first / 2 + i), sums[2 * i], sizeof(Plane));
    }
}

inline Handler choose_wmma(const Statement &one, Instruction &decoded) {
    if (!one.has("m16n16k16") || !one.types[0].is_float()) return nullptr;
    if (one.has("mma")) {
        decoded.detail = one.has("bf16");
        return one.types[0].bits == 32 && one.types.back().bits == 32 ? multiply_fragments : nullptr;
    }
    decoded.detail = one.has("col");
    bool is_single = one.types[0].bits == 32;
    if (one.has("store") && one.operands.size() == (is_single ? 10 : 6))
        return is_single ? Fragment<u32>::store : Fragment<u16>::store;
    if (one.has("load") && one.operands.size() == one.results + 2)
        return is_single ? Fragment<u32>::load : Fragment<u16>::load;
    return nullptr;
}
