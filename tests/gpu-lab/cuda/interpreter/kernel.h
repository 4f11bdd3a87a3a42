// A kernel that is ready to run, a block at a time.
#pragma once
#include "decode.h"
#include "registers.h"
#include "scheduler.h"

struct Launch {
    std::array<u32, 3> grid, block;
    u32 shared_bytes;
    std::vector<u8> arguments = {};

    u64 blocks() const { return u64(grid[0]) * grid[1] * grid[2]; }
    u32 threads() const { return block[0] * block[1] * block[2]; }
};

class Kernel {
    // Where the value of an operand that is no register comes from.
    struct Given {
        enum Kind { NUMBER, OWN, LOCAL, LANE, THREAD, THREADS, BLOCK, BLOCKS } kind;
        u64 value;  // The number, an offset, or an axis.
        int place = 0;
    };

    std::vector<Instruction> code;
    std::vector<std::string> texts;
    std::vector<int> places;
    std::vector<Given> given;
    int planes = 0;
    std::vector<std::pair<size_t, size_t>> parameters;  // Offset and size.
    std::vector<u8> own;                                // Room for the parameters, and then the tables.
    size_t local_bytes = 0;

    static size_t padded(size_t bytes) { return (bytes + 15) / 16 * 16; }

    std::map<std::string, Given> lay_out(const Ptx &ptx) {
        std::map<std::string, Given> symbols = {
            {"_", {Given::NUMBER, 0}}, {"WARP_SZ", {Given::NUMBER, LANES}}, {"%laneid", {Given::LANE, 0}}};
        for (u64 axis = 0; axis < 3; axis++) {
            std::string suffix = {'.', "xyz"[axis]};
            symbols["%tid" + suffix] = {Given::THREAD, axis};
            symbols["%ntid" + suffix] = {Given::THREADS, axis};
            symbols["%ctaid" + suffix] = {Given::BLOCK, axis};
            symbols["%nctaid" + suffix] = {Given::BLOCKS, axis};
        }
        auto add_own = [&](const Ptx::Variable &variable) {
            size_t start = own.size();
            symbols[variable.name] = {Given::OWN, start};
            own.resize(start + padded(variable.size));
            std::ranges::copy(variable.bytes, own.begin() + start);
            return start;
        };
        for (auto &parameter : ptx.parameters) parameters.push_back({add_own(parameter), parameter.size});
        for (auto &table : ptx.tables) add_own(table);
        for (auto &name : ptx.shared_names) symbols[name] = {Given::NUMBER, 0};
        for (auto &local : ptx.locals) {
            symbols[local.name] = {Given::LOCAL, local_bytes};
            local_bytes += padded(local.size);
        }
        return symbols;
    }

    static Given number(const std::string &word) {
        if (!isdigit(word[0]) && word[0] != '-') throw Fault("cannot interpret the operand `" + word + "`");
        bool is_float = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
        return {Given::NUMBER, is_float ? stoull(word.substr(2), nullptr, 16) : stoull(word, nullptr, 0)};
    }

    // For the controls, which show that the laboratory notices.
    void drop_as_asked(const Ptx &ptx) {
        int barriers = 0, waits = 0;
        for (Instruction &one : code) {
            bool is_wait = one.run == wait_for_groups || one.run == wait_for_all;
            if ((one.flow == Flow::BARRIER && settings::drops("barrier", ptx.name, ++barriers)) ||
                (is_wait && settings::drops("copy-wait", ptx.name, ++waits)))
                one = {do_nothing};
        }
    }

    static u32 along(u64 index, std::array<u32, 3> sides, int axis) {
        for (int before = 0; before < axis; before++) index /= sides[before];
        return index % sides[axis];
    }

    void fill(Plane *halves, const Given &one, const Launch &launch, Range memory, u32 first_thread) const {
        auto set = [&](auto of_thread) {
            EACH(lane, LANES) {
                u64 value = of_thread(first_thread + lane);
                halves[0][lane] = value;
                halves[1][lane] = value >> 32;
            }
        };
        u64 locals = memory.start + own.size();
        switch (one.kind) {
            case Given::NUMBER: return set([&](u32) { return one.value; });
            case Given::OWN: return set([&](u32) { return memory.start + one.value; });
            case Given::LOCAL: return set([&](u32 thread) { return locals + thread * local_bytes + one.value; });
            case Given::LANE: return set([&](u32 thread) { return thread % LANES; });
            case Given::THREAD: return set([&](u32 thread) { return along(thread, launch.block, one.value); });
            case Given::THREADS: return set([&](u32) { return launch.block[one.value]; });
            case Given::BLOCKS: return set([&](u32) { return launch.grid[one.value]; });
            case Given::BLOCK: return;
        }
    }

    void run_block(u64 index, const Launch &launch, std::vector<Scheduler> &warps, SharedMemory &shared) const {
        static std::vector<u16> storage;
        shared = SharedMemory(launch.shared_bytes, storage);
        for (size_t i = 0; i < warps.size(); i++) {
            warps[i].start(ALL_LANES >> (LANES - std::min<u32>(launch.threads() - LANES * i, LANES)));
            for (const Given &one : given)
                if (one.kind == Given::BLOCK)
                    warps[i].warp.planes[one.place].fill(along(index, launch.grid, one.value));
        }
        for (bool is_busy = true; is_busy;) {
            is_busy = false;
            shared.pass_barrier();
            for (Scheduler &warp : warps) {
                shared.next_turn();
                try {
                    is_busy |= warp.advance(code.data());
                } catch (const Fault &fault) {
                    throw Fault(fault.what() + (" at `" + texts[warp.latest] + "`"));
                }
            }
        }
    }

  public:
    u32 most_threads;

    explicit Kernel(const Ptx &ptx) : most_threads(ptx.most_threads) {
        Registers registers(ptx.statements);
        for (const Statement &one : ptx.statements) {
            code.push_back(decode(one));
            texts.push_back(one.text);
            if (one.guard.bits) code.back().guard = registers.place(one.guard);
            for (auto &operand : one.operands) places.push_back(registers.place(operand));
            if (one.guard.bits) registers.leave(one.guard, code.size() - 1);
            for (auto &operand : one.operands) registers.leave(operand, code.size() - 1);
        }
        const int *next = places.data();
        for (Instruction &one : code) one.places = std::exchange(next, next + one.count);
        planes = registers.planes;
        auto symbols = lay_out(ptx);
        for (auto &[name, place] : registers.given) {
            given.push_back(symbols.count(name) ? symbols[name] : number(name));
            given.back().place = place;
        }
        drop_as_asked(ptx);
    }

    // Copies the values that `cuLaunchKernel` is pointed to.
    std::vector<u8> pack(void **arguments) const {
        std::vector<u8> bytes = own;
        for (auto [offset, size] : parameters) memcpy(&bytes[offset], *arguments++, size);
        return bytes;
    }

    // Returns how many instructions the warps have carried out.
    u64 run(const Launch &launch, Memory &memory) const {
        static std::vector<Plane> all_planes;
        std::vector<Scheduler> warps((launch.threads() + LANES - 1) / LANES);
        std::vector<u8> bytes = launch.arguments;
        bytes.resize(own.size() + warps.size() * LANES * local_bytes, 0xFF);
        Block block = {memory, {}, Range::of(bytes.data(), bytes.size())};
        all_planes.resize(std::max(all_planes.size(), warps.size() * planes));
        for (size_t i = 0; i < warps.size(); i++) {
            warps[i].warp.block = &block;
            warps[i].warp.planes = all_planes.data() + i * planes;
            for (const Given &one : given) fill(warps[i].warp.planes + one.place, one, launch, block.own, i * LANES);
        }
        // Backwards, so that nothing can lean on the order of blocks.
        for (u64 index = launch.blocks(); index--;) run_block(index, launch, warps, block.shared);
        u64 steps = 0;
        for (const Scheduler &warp : warps) steps += warp.steps;
        return steps;
    }
};
