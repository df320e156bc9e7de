//! Links the shell's plugin and the PMI client's.

fn main() {
    // cargo would otherwise run this again, and link anew, whenever any file of the package changes.
    println!("cargo::rerun-if-env-changed=TARGET");
    // Flux unloads plugins, but libpmix's threads and our exit handler may still run our code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
