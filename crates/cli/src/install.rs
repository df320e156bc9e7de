//! The installation that this command is part of.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::launch::inherited::print;

pub const HOW_TO_INSTALL: &str = "this command was installed without the Flux plugin. To get that, run \
    `./autogen.sh && ./configure --prefix=DIR && make && make install` in a checkout of flux-pmix";

/// This program, also after its file has been replaced or removed by an upgrade.
pub const RUNNING_PROGRAM: &str = "/proc/self/exe";

/// Our exec agent for Open MPI's own mpirun: a script that gets each rank's program, and warns under Flux.
pub const AGENT_OF_OTHER_MPIRUN: &str = "libexec/flux-pmix/other-mpirun";

pub struct Installation {
    prefix: PathBuf,
    /// Holds `shell/plugins` and `upmi/plugins`.
    flux_libdir: PathBuf,
}

impl Installation {
    pub fn find() -> Option<Self> {
        let prefix = env::current_exe().ok()?.ancestors().nth(2)?.to_owned();
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let mut dirs =
            ["lib", "lib64", &multiarch].into_iter().map(|lib| prefix.join(lib).join("flux"));
        let flux_libdir = dirs.find(|dir| dir.join("shell/plugins/pmix.so").is_file())?;
        Some(Self { prefix, flux_libdir })
    }

    pub fn plugin(&self) -> PathBuf {
        self.flux_libdir.join("shell/plugins/pmix.so")
    }

    pub fn rc_dir(&self) -> PathBuf {
        let root = if self.prefix == Path::new("/usr") { Path::new("/") } else { &self.prefix };
        root.join("etc/flux/shell/lua.d")
    }
}

/// Prints `export` lines for a POSIX shell to `eval`. They keep what the variables hold already.
pub fn print_exports(with_mpirun: bool) -> Result<()> {
    let installation = Installation::find().context(HOW_TO_INSTALL)?;
    let mpirun = with_mpirun.then(|| ("PATH", installation.prefix.join("libexec/flux-pmix/bin")));
    let search_paths = [
        ("PATH", installation.prefix.join("bin")),
        ("FLUX_SHELL_RC_PATH", installation.rc_dir()),
        ("FLUX_PMI_CLIENT_SEARCHPATH", installation.flux_libdir.join("upmi/plugins")),
        ("FLUX_EXEC_PATH_PREPEND", installation.prefix.join("libexec/flux/cmd")),
    ];
    for (name, dir) in search_paths.into_iter().chain(mpirun) {
        let dir = dir.to_str().with_context(|| format!("{} is not UTF-8", dir.display()))?;
        print(&format!("export {name}={}\"${{{name}:+:${name}}}\"\n", shlex::try_quote(dir)?))?;
    }
    // mpirun would split the agent's path at a space.
    let agent = installation.prefix.join(AGENT_OF_OTHER_MPIRUN).display().to_string();
    if with_mpirun && !agent.contains(' ') {
        const NAME: &str = "PRTE_MCA_odls_base_exec_agent";
        let agent = shlex::try_quote(&agent)?;
        print(&format!("[ -n \"${{{NAME}:-}}\" ] || export {NAME}={agent}\n"))?;
    }
    Ok(())
}
