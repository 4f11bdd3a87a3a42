//! Tells the linker what it must keep, and Cargo what is embedded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=web");
    let is = |name: &str, value: &str| std::env::var(name).is_ok_and(|actual| actual == value);
    // CubeCL's compiler finds its parts in sections that nothing refers to. MinGW's linker would
    // drop them, and then no kernel compiles for any GPU.
    if is("CARGO_CFG_TARGET_OS", "windows") && is("CARGO_CFG_TARGET_ENV", "gnu") {
        println!("cargo::rustc-link-arg=-Wl,--no-gc-sections");
    }
}
