// A block's shared memory, which notices when two warps meet in it with no barrier between them,
// and when anything touches the target of a `cp.async` that has not been waited for.
//
// Between two barriers the warps take one turn each, and turns are numbered. Each pair of bytes
// remembers the turn that last wrote it, and the first turn since the barrier that read it.
#pragma once
#include "../common.h"

class SharedMemory {
    static constexpr u16 IN_FLIGHT = 0xFFFF;
    std::vector<u8> bytes;
    std::vector<u16> writers, readers;
    u16 turn = 0, first_turn = 1;

    template <int Size>
    struct Turns {
        static constexpr int BYTES = std::max(Size, 2);
        typedef u16 Vector __attribute__((vector_size(BYTES), aligned(2)));
        static Vector &at(std::vector<u16> &turns, u32 address) { return *(Vector *)&turns[address / 2]; }
        static bool any(auto flags) {
            u64 words[2] = {};
            memcpy(words, &flags, BYTES);
            return words[0] | words[1];
        }
    };

    auto is_rival(auto turns) const { return (turns >= first_turn) & (turns != turn); }

    void require_within(u32 address, u32 size) const {
        if (u64(address) + size > bytes.size()) throw Fault("an address outside shared memory");
    }

    bool is_in_flight(u32 address, int size) const {
        return std::count(&writers[address / 2], &writers[(address + size + 1) / 2], IN_FLIGHT);
    }

    [[noreturn, gnu::noinline]] void clash(u32 address, int size) const {
        if (is_in_flight(address, size)) throw Fault("shared memory is used before the wait for its cp.async");
        throw Fault("a race in shared memory");
    }

    template <int Size>
    bool is_contested(u32 address) {
        using T = Turns<Size>;
        require_within(address, Size);
        return T::any(is_rival(T::at(writers, address)) | is_rival(T::at(readers, address)));
    }

    template <int Size>
    void put(u32 address, const void *from, u16 writer) {
        Turns<Size>::at(writers, address) = typename Turns<Size>::Vector{} + writer;
        memcpy(&bytes[address], from, Size);
    }

  public:
    // For a new block, which finds NaNs.
    void reset(size_t size) {
        bytes.assign(size, 0xFF);
        writers.assign(size / 2 + 8, 0);
        readers.assign(size / 2 + 8, 0);
        turn = 0;
    }

    void pass_barrier() {
        if (turn > IN_FLIGHT - 64) {
            for (u16 &writer : writers) writer = writer == IN_FLIGHT ? IN_FLIGHT : 0;
            std::ranges::fill(readers, 0);
            turn = 0;
        }
        first_turn = turn + 1;
    }

    void next_turn() { turn++; }

    template <int Size>
    const u8 *read(u32 address) {
        using T = Turns<Size>;
        require_within(address, Size);
        if (T::any(is_rival(T::at(writers, address)))) clash(address, Size);
        auto &first = T::at(readers, address);
        first = first >= first_turn ? first : typename T::Vector{} + turn;
        return &bytes[address];
    }

    template <int Size>
    void write(u32 address, const void *from) {
        if (!is_contested<Size>(address)) return put<Size>(address, from, turn);
        // Several warps may write the same value.
        bool is_repeated = writers[address / 2] >= first_turn && !memcmp(&bytes[address], from, Size);
        if (!is_repeated || is_in_flight(address, Size)) clash(address, Size);
    }

    template <int Size>
    void begin_copy(u32 address) {
        static constexpr u64 NANS[2] = {~0ull, ~0ull};
        if (is_contested<Size>(address)) clash(address, Size);
        put<Size>(address, NANS, IN_FLIGHT);
    }

    template <int Size>
    void end_copy(u32 address, const void *from) {
        put<Size>(address, from, turn);
    }
};
