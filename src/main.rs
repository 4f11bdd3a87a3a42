//! The `lorakiln` command.

mod allocator;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> std::process::ExitCode {
    #[cfg(target_os = "linux")]
    quiet_wayland();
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

/// Whenever GPUs are listed, Mesa's device-select layer asks Wayland which one drives the screen,
/// and libwayland prints an error if it has no folder in which to look for its socket. With an empty
/// `WAYLAND_SOCKET` it fails in silence instead. Turning the layer off could renumber the GPUs.
#[cfg(target_os = "linux")]
fn quiet_wayland() {
    use std::env;
    use std::path::Path;

    let is_absolute = |name| env::var_os(name).is_some_and(|path| Path::new(&path).is_absolute());
    let may_connect = is_absolute("XDG_RUNTIME_DIR")
        || is_absolute("WAYLAND_DISPLAY")
        || env::var_os("WAYLAND_SOCKET").is_some();
    if !may_connect {
        // SAFETY: `main` calls this first, while there is no other thread.
        unsafe { env::set_var("WAYLAND_SOCKET", "") };
    }
}
