//! The `lorakiln` command.

/// Tensors are made and dropped all the time. The system's allocator returns large ones to the
/// kernel, and faulting them back in can double the time of a step on the CPU.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    lorakiln::enable_worker_process();
    lorakiln::run_command_line()
}
