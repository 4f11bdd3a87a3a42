// A block's shared memory, which notices when two warps meet in it with no barrier between them,
// and when anything touches the target of a `cp.async` that has not been waited for.
//
// Between two barriers the warps take one turn each, and turns are numbered. Each pair of bytes
// remembers the turn that last wrote it, and the first turn since the barrier that read it.
#pragma once
#include "../common.h"

// It only points to its storage, so that an instruction can hold a copy in the processor's registers.
class SharedMemory {
    static constexpr u16 IN_FLIGHT = 0xFFFF;
    u8 *bytes = nullptr;
    u16 *writers = nullptr, *readers = nullptr;
    u32 size = 0;
    u16 turn = 0, first_turn = 1;

    template <int Size>
    struct Turns {
        static constexpr int BYTES = std::max(Size, 2);
        typedef u16 Vector __attribute__((vector_size(BYTES), aligned(2)));
        static Vector &at(u16 *turns, u32 address) { return *(Vector *)&turns[address / 2]; }
        static bool any(auto flags) {
            u64 words[2] = {};
            memcpy(words, &flags, BYTES);
            return words[0] | words[1];
        }
    };

    auto is_rival(auto turns) const { return (turns >= first_turn) & (turns != turn); }

    void require_within(u32 address, u32 length) const {
        if (u64(address) + length > size) fail("an address outside shared memory");
    }

    template <int Size>
    bool is_in_flight(u32 address) const {
        return Turns<Size>::any(Turns<Size>::at(writers, address) == IN_FLIGHT);
    }

    template <int Size>
    [[noreturn]] void clash(u32 address) const {
        if (is_in_flight<Size>(address)) fail("shared memory is used before the wait for its cp.async");
        fail("a race in shared memory");
    }

    template <int Size>
    bool is_contested(u32 address) const {
        using T = Turns<Size>;
        require_within(address, Size);
        return T::any(is_rival(T::at(writers, address)) | is_rival(T::at(readers, address)));
    }

    template <int Size>
    void put(u32 address, const void *from, u16 writer) const {
        Turns<Size>::at(writers, address) = typename Turns<Size>::Vector{} + writer;
        memcpy(&bytes[address], from, Size);
    }

  public:
    SharedMemory() = default;

    // A new block finds NaNs.
    SharedMemory(u32 size, std::vector<u16> &storage) : size(size) {
        size_t pairs = (size + 15) / 16 * 8;
        storage.assign(3 * pairs, 0);
        bytes = (u8 *)storage.data();
        writers = storage.data() + pairs;
        readers = writers + pairs;
        std::fill_n(bytes, size, 0xFF);
    }

    void pass_barrier() {
        if (turn > IN_FLIGHT - 64) {
            for (u32 pair = 0; 2 * pair < size; pair++) {
                writers[pair] = writers[pair] == IN_FLIGHT ? IN_FLIGHT : 0;
                readers[pair] = 0;
            }
            turn = 0;
        }
        first_turn = turn + 1;
    }

    void next_turn() { turn++; }

    template <int Size>
    const u8 *read(u32 address) const {
        using T = Turns<Size>;
        require_within(address, Size);
        if (T::any(is_rival(T::at(writers, address)))) clash<Size>(address);
        auto &first = T::at(readers, address);
        if (T::any(first < first_turn)) first = first >= first_turn ? first : typename T::Vector{} + turn;
        return &bytes[address];
    }

    template <int Size>
    void write(u32 address, const void *from) const {
        if (!is_contested<Size>(address)) return put<Size>(address, from, turn);
        // Several warps may write the same value.
        bool is_repeated = writers[address / 2] >= first_turn && !memcmp(&bytes[address], from, Size);
        if (!is_repeated || is_in_flight<Size>(address)) clash<Size>(address);
    }

    template <int Size>
    void begin_copy(u32 address) const {
        static constexpr u64 NANS[2] = {~0ull, ~0ull};
        if (is_contested<Size>(address)) clash<Size>(address);
        put<Size>(address, NANS, IN_FLIGHT);
    }

    template <int Size>
    void end_copy(u32 address, const void *from) const {
        put<Size>(address, from, turn);
    }
};
