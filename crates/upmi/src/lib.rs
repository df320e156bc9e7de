//! The method `pmix` of Flux's PMI client, with which a broker starts under any PMIx launcher.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_flux::api::sys as flux;
use flux_pmix_libpmix::client::{Client, has_server};
use flux_pmix_libpmix::{Loaded, catch_panic, is_outer_contact, locate};
use serde_json::{Value, json};

struct State {
    /// From `--method=pmix:PATH`.
    library: Option<PathBuf>,
    client: Option<Client>,
}

static STATE: Mutex<State> = Mutex::new(State { library: None, client: None });

/// # Safety
/// `plugin` must be a plugin that Flux is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux::flux_plugin_t) -> c_int {
    catch_panic(|| {
        // SAFETY: the caller's promise. The strings are static, and the handler takes no data of ours.
        unsafe {
            let named = flux::flux_plugin_set_name(plugin, c"pmix".as_ptr());
            let (topics, no_data) = (c"upmi.*".as_ptr(), ptr::null_mut());
            named.min(flux::flux_plugin_add_handler(plugin, topics, Some(dispatch), no_data))
        }
    })
    .unwrap_or(-1)
}

unsafe extern "C" fn dispatch(
    _: *mut flux::flux_plugin_t,
    topic: *const c_char,
    arguments: *mut flux::flux_plugin_arg_t,
    _: *mut c_void,
) -> c_int {
    // SAFETY: Flux passes a C string and its arguments, both valid for this call.
    catch_panic(|| unsafe { serve(CStr::from_ptr(topic), arguments) }).unwrap_or(-1)
}

/// # Safety
/// `arguments` are those of the callback that is running.
unsafe fn serve(topic: &CStr, arguments: *mut flux::flux_plugin_arg_t) -> c_int {
    let mut text = ptr::null_mut();
    // SAFETY: the caller's promise. The JSON is from malloc and ours.
    let request = unsafe {
        flux::flux_plugin_arg_get(arguments, flux::ABI_PLUGIN_ARG_IN as c_int, &mut text);
        let request =
            (!text.is_null()).then(|| serde_json::from_slice(CStr::from_ptr(text).to_bytes()));
        libc::free(text.cast());
        request.and_then(Result::ok).unwrap_or_default()
    };
    let state = &mut STATE.lock().unwrap_or_else(PoisonError::into_inner);
    // Caught here too, so that Flux can show the panic's message.
    let (status, reply) = match catch_panic(|| state.answer(topic.to_bytes(), &request)).flatten() {
        Ok(reply) => (0, reply),
        Err(error) => (-1, json!({ "errmsg": format!("{error:#}") })),
    };
    // JSON has no NUL.
    let reply = CString::new(reply.to_string()).unwrap_or_default();
    // SAFETY: the caller's promise, and the text is copied.
    status.min(unsafe {
        flux::flux_plugin_arg_set(arguments, flux::ABI_PLUGIN_ARG_OUT as c_int, reply.as_ptr())
    })
}

impl State {
    fn answer(&mut self, topic: &[u8], request: &Value) -> Result<Value> {
        let text = |name: &str| {
            request[name].as_str().with_context(|| format!("the request has no {name}"))
        };
        match topic {
            // After a failure here Flux tries other methods, and may start each broker alone. So whatever
            // else can go wrong is left to `upmi.initialize`.
            b"upmi.preinit" => {
                ensure!(has_server(), "no PMIx launcher started this process");
                self.library = request["path"].as_str().map(PathBuf::from);
            }
            b"upmi.initialize" => return self.initialize(),
            b"upmi.put" => self.client()?.put(text("key")?, text("value")?)?,
            b"upmi.barrier" => self.client()?.exchange()?,
            b"upmi.get" => {
                let rank = request["rank"].as_u64().map(u32::try_from).transpose()?;
                return Ok(json!({ "value": self.client()?.get(rank, text("key")?)? }));
            }
            b"upmi.abort" => self.client()?.abort(text("msg")?)?,
            b"upmi.finalize" => {
                self.client.take().context("PMIx is not initialized")?.finalize()?
            }
            _ => bail!("{} is not implemented", String::from_utf8_lossy(topic)),
        }
        Ok(json!({}))
    }

    fn client(&self) -> Result<&Client> {
        self.client.as_ref().context("PMIx is not initialized")
    }

    fn initialize(&mut self) -> Result<Value> {
        let variables = locate::own_variables();
        let library = Loaded::new(locate::choose(self.library.as_deref(), &variables))?;
        // SAFETY: a broker starts its threads later.
        let client = self.client.insert(unsafe { Client::connect(library) }?);
        // The new instance's programs must not take themselves for this rank, nor get the settings
        // that libpmix has just derived from its server's.
        let derived = |name: &str| name.starts_with("PMIX_") && !variables.contains_key(name);
        for name in
            locate::own_variables().keys().filter(|name| is_outer_contact(name) || derived(name))
        {
            // SAFETY: as above, and libpmix's thread is idle between our calls.
            unsafe { env::remove_var(name) };
        }
        Ok(json!({ "rank": client.rank(), "size": client.size()?, "name": client.job_name()? }))
    }
}
