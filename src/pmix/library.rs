//! The one libpmix of this process, loaded when a job asks for it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use super::locate::Choice;
use super::sys::*;

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// Declares a table of functions that are looked up by their names.
macro_rules! functions {
    ($table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn find(library: &libloading::os::unix::Library) -> anyhow::Result<Self> {
                // SAFETY: each type is the function's declared one, and the library stays loaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}
pub(super) use functions;

functions!(Api {
    fn PMIx_Get_version() -> *const c_char;
    fn PMIx_Error_string(pmix_status_t) -> *const c_char;
    fn PMIx_server_init(*mut pmix_server_module_t, *mut pmix_info_t, usize) -> pmix_status_t;
    fn PMIx_server_finalize() -> pmix_status_t;
    fn PMIx_server_register_nspace(
        *const c_char, c_int, *mut pmix_info_t, usize, pmix_op_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_server_deregister_nspace(*const c_char, pmix_op_cbfunc_t, *mut c_void);
    fn PMIx_server_register_client(
        *const pmix_proc_t, libc::uid_t, libc::gid_t, *mut c_void, pmix_op_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_server_deregister_client(*const pmix_proc_t, pmix_op_cbfunc_t, *mut c_void);
    fn PMIx_server_setup_fork(*const pmix_proc_t, *mut *mut *mut c_char) -> pmix_status_t;
    fn PMIx_server_dmodex_request(
        *const pmix_proc_t, pmix_dmodex_response_fn_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_server_deregister_resources(
        *mut pmix_info_t, usize, pmix_op_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_server_generate_locality_string(*const pmix_cpuset_t, *mut *mut c_char) -> pmix_status_t;
    fn PMIx_Register_event_handler(
        *mut pmix_status_t, usize, *mut pmix_info_t, usize,
        pmix_notification_fn_t, pmix_hdlr_reg_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_Deregister_event_handler(usize, pmix_op_cbfunc_t, *mut c_void) -> pmix_status_t;
    fn PMIx_Notify_event(
        pmix_status_t, *const pmix_proc_t, pmix_data_range_t, *const pmix_info_t, usize,
        pmix_op_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_Data_pack(
        *const pmix_proc_t, *mut pmix_data_buffer_t, *mut c_void, i32, pmix_data_type_t
    ) -> pmix_status_t;
    fn PMIx_Data_unpack(
        *const pmix_proc_t, *mut pmix_data_buffer_t, *mut c_void, *mut i32, pmix_data_type_t
    ) -> pmix_status_t;
    fn PMIx_Value_destruct(*mut pmix_value_t);
});

/// Major, minor and patch number.
pub type Version = (u32, u32, u32);

pub struct Library {
    pub(super) handle: unix::Library,
    pub(super) api: Api,
    pub choice: Choice,
    pub version: Version,
}

impl Library {
    /// Loads the library for good: it installs hooks in libevent that nothing can take back.
    pub fn load(choice: Choice) -> Result<&'static Self> {
        let context = format!("cannot use libpmix {} ({})", choice.path.display(), choice.reason);
        let library = Self::open(choice).context(context)?;
        LIBRARY.set(library).map_err(|_| anyhow!("a libpmix is loaded already"))?;
        Self::loaded().context("libpmix was not kept")
    }

    pub(super) fn loaded() -> Option<&'static Self> {
        LIBRARY.get()
    }

    fn open(choice: Choice) -> Result<Self> {
        let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: this runs the library's initializers, which the job's owner or site chose to trust.
        let handle = unsafe { unix::Library::open(Some(&choice.path), flags) }?;
        let api = Api::find(&handle).context("it is not OpenPMIx 4.2 or later")?;
        // SAFETY: the function needs no set-up and returns a static string.
        let banner = unsafe { CStr::from_ptr((api.PMIx_Get_version)()) }.to_string_lossy();
        let version =
            parse_version(&banner).with_context(|| format!("it calls itself {banner:?}"))?;
        ensure!(version >= (4, 2, 0), "it is {banner}, and 4.2 or later is needed");
        Ok(Self { handle, api, choice, version })
    }

    /// Turns the status that `call` returned into a result.
    pub(super) fn check(&self, call: &str, status: pmix_status_t) -> Result<()> {
        if status == SUCCESS || status == PMIX_OPERATION_SUCCEEDED {
            return Ok(());
        }
        // SAFETY: the function returns a static string for any number.
        let text = unsafe { CStr::from_ptr((self.api.PMIx_Error_string)(status)) };
        bail!("{call}: {}", text.to_string_lossy())
    }
}

pub fn version_text((major, minor, patch): Version) -> String {
    format!("{major}.{minor}.{patch}")
}

/// Finds the version in a text such as `OpenPMIx 5.0.8a1 (PMIx Standard: 5.1)`.
pub(super) fn parse_version(text: &str) -> Option<Version> {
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
