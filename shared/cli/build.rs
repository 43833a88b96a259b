//! Finds the repository's lock file for `foldstream new`.
//!
//! In `starter` it is a symbolic link, so that it cannot drift. A package holds the file itself,
//! and a checkout without links, as on Windows, holds its path as its text.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let name = "Cargo.lock.in";
    let text = std::fs::read_to_string(format!("starter/{name}"))?;
    let path = if text.starts_with("../") {
        text.trim_end()
    } else {
        name
    };
    println!("cargo::rustc-env=STARTER_LOCK={path}");
    Ok(())
}
