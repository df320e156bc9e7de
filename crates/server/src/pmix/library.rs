//! The one libpmix of this process, loaded when a job asks for it, and its server's functions.

use std::ffi::{c_char, c_int, c_void};
use std::ops::Deref;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use flux_pmix_libpmix::locate::Choice;
use flux_pmix_libpmix::sys::*;
use flux_pmix_libpmix::{Loaded, functions};

static LIBRARY: OnceLock<Library> = OnceLock::new();

functions!(pub(super) Api {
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
    fn PMIx_Register_event_handler(
        *mut pmix_status_t, usize, *mut pmix_info_t, usize,
        pmix_notification_fn_t, pmix_hdlr_reg_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_Deregister_event_handler(usize, pmix_op_cbfunc_t, *mut c_void) -> pmix_status_t;
    fn PMIx_Notify_event(
        pmix_status_t, *const pmix_proc_t, pmix_data_range_t, *const pmix_info_t, usize,
        pmix_op_cbfunc_t, *mut c_void
    ) -> pmix_status_t;
    fn PMIx_Store_internal(*const pmix_proc_t, *const c_char, *mut pmix_value_t) -> pmix_status_t;
    fn PMIx_Data_pack(
        *const pmix_proc_t, *mut pmix_data_buffer_t, *mut c_void, i32, pmix_data_type_t
    ) -> pmix_status_t;
    fn PMIx_Data_unpack(
        *const pmix_proc_t, *mut pmix_data_buffer_t, *mut c_void, *mut i32, pmix_data_type_t
    ) -> pmix_status_t;
    fn PMIx_Value_destruct(*mut pmix_value_t);
});

pub struct Library {
    loaded: Loaded,
    pub(super) api: Api,
}

impl Library {
    pub fn load(choice: Choice) -> Result<&'static Self> {
        let loaded = Loaded::new(choice)?;
        let api =
            Api::find(&loaded.handle).context("libpmix lacks a function that a server needs")?;
        LIBRARY.set(Self { loaded, api }).map_err(|_| anyhow!("a libpmix is loaded already"))?;
        Self::loaded().context("libpmix was not kept")
    }

    pub(super) fn loaded() -> Option<&'static Self> {
        LIBRARY.get()
    }
}

impl Deref for Library {
    type Target = Loaded;

    fn deref(&self) -> &Loaded {
        &self.loaded
    }
}
