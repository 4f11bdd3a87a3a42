//! The `lorakiln` command.

mod allocator;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> std::process::ExitCode {
    lorakiln::enable_worker_process();
    // Windows gives the first thread an eighth of the stack that other systems do.
    let roomy =
        || std::thread::Builder::new().stack_size(8 << 20).spawn(lorakiln::run_command_line);
    match cfg!(windows).then(roomy) {
        Some(Ok(thread)) => thread.join().unwrap_or(std::process::ExitCode::FAILURE),
        _ => lorakiln::run_command_line(),
    }
}
