//! The plugin is loaded into every job shell of a site, so what it links is a list that grows only on purpose.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::process::Command;

const ALLOWED: &str = "
    adler2 anyhow base64 bitflags block-buffer bytes cfg-if cobs cpufeatures crc32fast
    crypto-common digest elf fastrand flate2 flux-pmix-core flux-pmix-flux flux-pmix-inspect
    flux-pmix-libpmix flux-pmix-plugin flux-pmix-server getrandom hybrid-array itoa libc
    libloading linux-raw-sys lru lz4_flex memchr memoffset miniz_oxide nix once_cell
    perf-event-open-sys postcard quick-xml rangemap rustix serde serde_core serde_json sha2 simd-adler32 strsim tempfile
    thiserror typenum xxhash-rust zmij
";

#[test]
fn the_plugin_links_only_the_listed_crates() {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--frozen", "--package=flux-pmix-plugin"])
        .args(["--edges=normal,no-proc-macro", "--prefix=none"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    let tree = String::from_utf8(tree.stdout).unwrap();
    let linked: BTreeSet<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(linked.contains("flux-pmix-server"), "{tree}");
    let allowed = ALLOWED.split_whitespace().collect();
    assert_eq!(Vec::from_iter(linked.difference(&allowed).copied()), [""; 0]);
}
