//! The `lorakiln` command.

mod allocator;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> std::process::ExitCode {
    lorakiln::enable_worker_process();
    // Windows gives the first thread an eighth of the stack that other systems do.
    if cfg!(windows) {
        let builder = std::thread::Builder::new().stack_size(8 << 20);
        if let Ok(thread) = builder.spawn(lorakiln::run_command_line) {
            return thread.join().unwrap_or(std::process::ExitCode::FAILURE);
        }
    }
    lorakiln::run_command_line()
}
