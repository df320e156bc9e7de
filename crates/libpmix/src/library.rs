//! A libpmix that has been loaded.

use std::ffi::{CStr, OsString, c_char};

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::boundary::{with_variables, without_signals};
use crate::locate::Choice;
use crate::sys::*;

/// Declares a table of functions that are looked up by name, in a libpmix or what it links.
#[macro_export]
macro_rules! functions {
    ($visibility:vis $table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn find(library: &$crate::Handle) -> anyhow::Result<Self> {
                // SAFETY: each type is the function's declared one, and the library stays loaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

pub type Handle = unix::Library;

functions!(Common {
    fn PMIx_Get_version() -> *const c_char;
    fn PMIx_Error_string(pmix_status_t) -> *const c_char;
});

/// Major, minor and patch number.
pub type Version = (u32, u32, u32);

pub struct Loaded {
    pub handle: Handle,
    pub choice: Choice,
    pub version: Version,
    api: Common,
}

impl Loaded {
    /// Loads the library and never unloads it: it installs hooks in libevent that nothing can take back.
    pub fn new(choice: Choice) -> Result<Self> {
        let context = format!("cannot use libpmix {} ({})", choice.path.display(), choice.reason);
        Self::open(choice).context(context)
    }

    fn open(choice: Choice) -> Result<Self> {
        let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: this runs the library's initializers, which the job's owner or site chose to trust.
        let handle = unsafe { unix::Library::open(Some(&choice.path), flags) }?;
        let api = Common::find(&handle).context("it is not OpenPMIx 4.2 or later")?;
        // SAFETY: the function needs no set-up and returns a static string.
        let banner = unsafe { CStr::from_ptr((api.PMIx_Get_version)()) }.to_string_lossy();
        let version =
            parse_version(&banner).with_context(|| format!("it calls itself {banner:?}"))?;
        ensure!(version >= (4, 2, 0), "it is {banner}, and 4.2 or later is needed");
        Ok(Self { handle, api, choice, version })
    }

    /// Runs libpmix's `start` with signals blocked, and with variables set or unset meanwhile.
    ///
    /// # Safety
    /// No other thread may be using the environment.
    pub unsafe fn start_with<T>(
        &self,
        variables: impl IntoIterator<Item = (OsString, Option<OsString>)>,
        start: impl FnOnce() -> T,
    ) -> Result<T> {
        let prefix =
            self.choice.vendored_prefix().map(|dir| ("PMIX_PREFIX".into(), Some(dir.into())));
        // SAFETY: the caller's promise.
        unsafe { with_variables(variables.into_iter().chain(prefix), || without_signals(start)) }
    }

    /// Turns the status that `call` returned into a result.
    pub fn check(&self, call: &str, status: pmix_status_t) -> Result<()> {
        if status == SUCCESS || status == PMIX_OPERATION_SUCCEEDED {
            return Ok(());
        }
        // SAFETY: the function returns a static string for any number.
        let text = unsafe { CStr::from_ptr((self.api.PMIx_Error_string)(status)) };
        bail!("{call}: {}", text.to_string_lossy())
    }
}

/// Whether a server can serve PMIx groups, which MPI Sessions need, to a client. The messages about groups
/// changed twice and are not negotiated, so both must be on the same side of each change.
pub fn serves_groups(server: Version, client: Version) -> bool {
    [(4, 2, 4), (6, 0, 0)].iter().all(|&change| (server >= change) == (client >= change))
}

pub fn version_text((major, minor, patch): Version) -> String {
    format!("{major}.{minor}.{patch}")
}

/// Finds the version in a text such as `OpenPMIx 5.0.8a1 (PMIx Standard: 5.1)`.
pub fn parse_version(text: &str) -> Option<Version> {
    let word = text.split(' ').find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
    let mut numbers = word.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??, numbers.next()??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_version_in_a_banner() {
        assert_eq!(parse_version("OpenPMIx 5.0.10rc1 (PMIx Standard: 5.1)"), Some((5, 0, 10)));
        assert_eq!(parse_version("4.2.2"), Some((4, 2, 2)));
        assert_eq!(parse_version("OpenPMIx"), None);
    }
}
