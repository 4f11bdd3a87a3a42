// The calls that load kernels and launch them.
#pragma once
#include <fstream>

#include "../interpreter/kernel.h"
#include "copies.h"

// A launch's nominal time is that of four instructions a cycle in each SM.
constexpr double LAUNCH_SECONDS = 2e-6, STEPS_A_SECOND = 4 * 1.5e9;

// A module has one kernel, and stands for it too.
struct CUfunc_st {
    std::string label;
    std::shared_ptr<const Kernel> kernel;  // Null if kernels are being skipped.
    u32 shared_bytes = 48 << 10;
};

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
    return call([&] {
        require_context();
        std::string text = (const char *)image, label = "a module";
        try {
            label = entry_name(text) + "-" + std::to_string(std::hash<std::string>()(text) % 100'000'000);
            if (!settings::KEEP.empty()) std::ofstream(settings::KEEP + "/" + label + ".ptx") << text;
            *out = CUmodule(new CUfunc_st{label, driver.is_skipping ? nullptr : std::make_shared<Kernel>(Ptx(text))});
        } catch (const std::exception &error) {
            throw Refusal{CUDA_ERROR_INVALID_PTX, label + ": " + error.what()};
        }
    });
}

CUresult cuModuleUnload(CUmodule module) {
    delete CUfunction(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *) {
    *out = CUfunction(module);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    return call([&] {
        if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
        require(value <= settings::SHARED_BYTES, function->label + ": more shared memory than the card has");
        function->shared_bytes = value;
    });
}

inline void require_possible(CUfunction function, const Launch &launch) {
    auto [x, y, z] = launch.grid;
    u32 most_threads = function->kernel ? function->kernel->most_threads : 1024;
    require(launch.blocks() && x <= INT32_MAX && y <= 65535 && z <= 65535, function->label + ": an impossible grid");
    require(launch.threads() && launch.threads() <= most_threads && launch.block[2] <= 64,
            function->label + ": an impossible block");
    require(launch.shared_bytes <= function->shared_bytes, function->label + ": more shared memory than it asked for");
}

inline const char *launch_kind(CUstream stream) { return capture_of(stream) ? "captured" : "launch"; }

CUresult cuLaunchKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y, u32 block_z,
                        u32 shared_bytes, CUstream stream, void **arguments, void **) {
    return call([&] {
        Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
        require_possible(function, launch);
        if (!driver.is_skipping) launch.arguments = function->kernel->pack(arguments);
        note(launch_kind(stream), function->label, launch.blocks(), launch.threads(), shared_bytes);
        auto run = [launch, kernel = function->kernel] {
            u64 steps = driver.is_skipping ? 0 : kernel->run(launch, driver.memory);
            Footprint footprint = driver.memory.take_footprint();
            footprint.seconds = LAUNCH_SECONDS + steps / (STEPS_A_SECOND * settings::SMS);
            return footprint;
        };
        submit(stream, {.name = function->label, .run = run, .computes = true});
    });
}

int gpuLabQueue(void *stream, const Work &work, const std::vector<Range> &operands) {
    return call([&] {
        for (Range range : operands)
            require(!range.size() || driver.memory.holds(range), work.name + ": an operand outside all memory");
        note(launch_kind(CUstream(stream)), work.name, 0, 0, 0);
        auto run = [=] {
            for (Range range : operands) require_not_freed(range);
            Footprint footprint = driver.is_skipping ? Footprint{} : work.run();
            footprint.seconds += LAUNCH_SECONDS;
            return footprint;
        };
        submit(CUstream(stream), {.name = work.name, .run = run, .computes = true});
    });
}
