//! What we use of elfutils' libdw, which is loaded at run time so that building needs none.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use flux_pmix_libpmix::{Handle, functions, owned_text};

/// Any of libdw's opaque types.
pub type Opaque = *mut c_void;

/// `Dwarf_Die` and `Dwarf_Attribute`, which callers only hold.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Die([usize; 4]);
#[repr(C)]
#[derive(Default)]
pub struct Attribute([usize; 4]);

/// `Dwfl_Callbacks`.
#[repr(C)]
pub struct FileCallbacks {
    pub find_elf: unsafe extern "C" fn(
        Opaque,
        Opaque,
        *const c_char,
        u64,
        *mut *mut c_char,
        *mut Opaque,
    ) -> c_int,
    pub find_debuginfo: unsafe extern "C" fn(),
    pub unused: [usize; 2],
}

/// `Dwfl_Thread_Callbacks`.
#[repr(C)]
pub struct ThreadCallbacks {
    pub next_thread: unsafe extern "C" fn(Opaque, Opaque, *mut Opaque) -> c_int,
    pub get_thread: unsafe extern "C" fn(Opaque, c_int, Opaque, *mut Opaque) -> bool,
    pub memory_read: unsafe extern "C" fn(Opaque, u64, *mut u64, Opaque) -> bool,
    pub set_initial_registers: unsafe extern "C" fn(Opaque, Opaque) -> bool,
    pub unused: [usize; 2],
}

/// `dwfl_frame_reg`, which libdw has from 0.188. It returns 0 if the frame's register is known.
type FrameRegister = unsafe extern "C" fn(Opaque, c_uint, *mut u64) -> c_int;

functions!(pub Libdw {
    fn dwfl_begin(*const FileCallbacks) -> Opaque;
    fn dwfl_end(Opaque);
    fn dwfl_errmsg(c_int) -> *const c_char;
    fn dwfl_standard_find_debuginfo();
    fn dwfl_linux_proc_report(Opaque, c_int) -> c_int;
    fn dwfl_report_end(Opaque, Opaque, Opaque) -> c_int;
    fn dwfl_attach_state(Opaque, Opaque, c_int, *const ThreadCallbacks, Opaque) -> bool;
    fn dwfl_thread_state_registers(Opaque, c_int, c_uint, *const u64) -> bool;
    fn dwfl_thread_state_register_pc(Opaque, u64);
    fn dwfl_getthread_frames(Opaque, c_int, unsafe extern "C" fn(Opaque, Opaque) -> c_int, Opaque) -> c_int;
    fn dwfl_frame_pc(Opaque, *mut u64, *mut bool) -> bool;
    fn dwfl_addrmodule(Opaque, u64) -> Opaque;
    fn dwfl_module_info(Opaque, Opaque, *mut u64, *mut u64, Opaque, Opaque, Opaque, Opaque) -> *const c_char;
    fn dwfl_module_addrinfo(Opaque, u64, *mut u64, *mut libc::Elf64_Sym, Opaque, Opaque, Opaque) -> *const c_char;
    fn dwfl_module_getsrc(Opaque, u64) -> Opaque;
    fn dwfl_lineinfo(Opaque, Opaque, *mut c_int, Opaque, Opaque, Opaque) -> *const c_char;
    fn dwfl_module_addrdie(Opaque, u64, *mut u64) -> *mut Die;
    fn dwarf_getscopes(*mut Die, u64, *mut *mut Die) -> c_int;
    fn dwarf_getscopes_die(*mut Die, *mut *mut Die) -> c_int;
    fn dwarf_tag(*mut Die) -> c_int;
    fn dwarf_attr_integrate(*mut Die, c_uint, *mut Attribute) -> *mut Attribute;
    fn dwarf_formstring(*mut Attribute) -> *const c_char;
    fn dwarf_formudata(*mut Attribute, *mut u64) -> c_int;
    fn dwarf_getsrcfiles(*mut Die, *mut Opaque, *mut usize) -> c_int;
    fn dwarf_filesrc(Opaque, usize, Opaque, Opaque) -> *const c_char;
    fn dwfl_report_elf(Opaque, *const c_char, *const c_char, c_int, u64, bool) -> Opaque;
    fn dwfl_module_getsymtab(Opaque) -> c_int;
    fn dwfl_module_getsym_info(Opaque, c_int, *mut libc::Elf64_Sym, *mut u64, Opaque, Opaque, Opaque) -> *const c_char;
    fn dwfl_module_nextcu(Opaque, *mut Die, *mut u64) -> *mut Die;
    fn dwarf_child(*mut Die, *mut Die) -> c_int;
    fn dwarf_siblingof(*mut Die, *mut Die) -> c_int;
    fn dwarf_diename(*mut Die) -> *const c_char;
    fn dwarf_formref_die(*mut Attribute, *mut Die) -> *mut Die;
    fn dwarf_peel_type(*mut Die, *mut Die) -> c_int;
    fn dwarf_srclang(*mut Die) -> c_int;
    fn dwarf_bytesize(*mut Die) -> c_int;
    fn elf_memory(*mut u8, usize) -> Opaque;
});

/// The loaded library, for the callbacks that get no argument of ours.
pub static LOADED: OnceLock<Libdw> = OnceLock::new();

pub static FRAME_REGISTER: OnceLock<FrameRegister> = OnceLock::new();

impl Libdw {
    pub fn load() -> Result<&'static Self> {
        // SAFETY: this runs libdw's initializers. It is never unloaded.
        let library = unsafe { Handle::open(Some(Path::new("libdw.so.1")), libc::RTLD_NOW) }
            .context("its node lacks libdw; install elfutils-libs or libdw1")?;
        let library = Box::leak(Box::new(library));
        // SAFETY: the type is the function's declared one, and the library stays loaded.
        if let Ok(function) = unsafe { library.get::<FrameRegister>(b"dwfl_frame_reg") } {
            FRAME_REGISTER.get_or_init(|| *function);
        }
        let libdw = Self::find(library)?;
        Ok(LOADED.get_or_init(|| libdw))
    }

    pub fn last_error(&self) -> anyhow::Error {
        // SAFETY: -1 asks for the last error, whose text is static.
        anyhow!("libdw: {}", unsafe { owned_text((self.dwfl_errmsg)(-1)) }.unwrap_or_default())
    }
}
