//! A process as libdw sees it: its files, and the walk from a snapshot to its callers.

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fs::{self, File};
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::{Result, ensure};
use flux_pmix_inspect::{Registers, Snapshot, without_signature};
use flux_pmix_libpmix::{catch_panic, owned_text};

use crate::libdw::{FRAME_REGISTER, FileCallbacks, LOADED, Libdw, Opaque, ThreadCallbacks};
use crate::memory::Memory;

/// The most frames that are unwound, as a rank may hang in endless recursion.
pub const MAX_DEPTH: usize = 256;

/// DWARF's numbers for the stack pointer and the frame pointer.
const POINTERS: [c_int; 2] = if cfg!(target_arch = "aarch64") { [31, 29] } else { [7, 6] };

/// DWARF's number for AArch64's link register.
const LINK_REGISTER: usize = 30;

/// Values to try for the registers that the kernel does not show of a sleeping thread.
#[derive(Clone, Copy, Default)]
pub struct Guess {
    pub frame_pointer: Option<u64>,
    pub link_register: Option<u64>,
}

/// One step of a walk up a stack.
#[derive(Clone, PartialEq)]
pub struct Step {
    /// An address within the instruction that the frame is at, which for a caller is its call.
    pub address: u64,
    /// Whether this is the frame that the kernel has made for a signal's handler to return to.
    pub is_signal_frame: bool,
    /// The first registers in DWARF's order, where they are known.
    pub registers: [Option<u64>; if cfg!(target_arch = "aarch64") { 32 } else { 16 }],
}

impl Step {
    pub fn return_address(&self) -> u64 {
        self.address + 1
    }

    pub fn stack_pointer(&self) -> Option<u64> {
        self.registers[POINTERS[0] as usize]
    }
}

/// The process whose files are being opened.
static PID: AtomicI32 = AtomicI32::new(0);

pub struct Process {
    libdw: &'static Libdw,
    session: Opaque,
    _callbacks: Box<FileCallbacks>,
    /// Points to the [`Walk`] that is under way. libdw takes the argument of its callbacks only once for a
    /// session, so it is given the address of this cell.
    walk: Box<Cell<Opaque>>,
}

/// A program or a library.
pub struct Module {
    pub handle: Opaque,
    pub path: String,
    pub start: u64,
    _process: Rc<Process>,
}

impl Module {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

struct Walk<'a> {
    libdw: &'static Libdw,
    snapshot: &'a Snapshot,
    memory: &'a Memory,
    guess: Guess,
    steps: Vec<Step>,
    /// How many steps there were when memory beyond the snapshot was first read.
    copied_steps: Cell<Option<usize>>,
}

static THREAD_CALLBACKS: ThreadCallbacks =
    ThreadCallbacks { next_thread, get_thread, memory_read, set_initial_registers, unused: [0; 2] };

impl Process {
    fn begin(libdw: &'static Libdw, pid: i32) -> Result<Self> {
        PID.store(pid, Ordering::Relaxed);
        let find_debuginfo = libdw.dwfl_standard_find_debuginfo;
        let callbacks = Box::new(FileCallbacks { find_elf, find_debuginfo, unused: [0; 2] });
        // SAFETY: the callbacks live as long as the session.
        let session = unsafe { (libdw.dwfl_begin)(&*callbacks) };
        ensure!(!session.is_null(), libdw.last_error());
        Ok(Self { libdw, session, _callbacks: callbacks, walk: Box::new(Cell::new(null_mut())) })
    }

    pub fn new(libdw: &'static Libdw, pid: i32) -> Result<Rc<Self>> {
        let process = Self::begin(libdw, pid)?;
        let (session, walk) = (process.session, process.walk.as_ptr().cast());
        // SAFETY: the session is ours, and the cell lives as long. Only a walk calls back.
        unsafe {
            let status = (libdw.dwfl_linux_proc_report)(session, pid)
                | (libdw.dwfl_report_end)(session, null_mut(), null_mut());
            ensure!(status == 0, "its memory map cannot be read");
            ensure!(
                (libdw.dwfl_attach_state)(session, null_mut(), pid, &THREAD_CALLBACKS, walk),
                libdw.last_error()
            );
        }
        Ok(Rc::new(process))
    }

    /// A program or library of a process that is gone, at the addresses that it was linked for.
    pub fn module_of_file(libdw: &'static Libdw, file: &Path) -> Option<Module> {
        let (process, name) =
            (Self::begin(libdw, 0).ok()?, CString::new(file.as_os_str().as_bytes()).ok()?);
        // SAFETY: the session is ours, and copies the C string.
        let handle = unsafe {
            let handle =
                (libdw.dwfl_report_elf)(process.session, name.as_ptr(), name.as_ptr(), -1, 0, true);
            (libdw.dwfl_report_end)(process.session, null_mut(), null_mut());
            handle
        };
        (!handle.is_null()).then(|| Module {
            handle,
            path: file.display().to_string(),
            start: 0,
            _process: process.into(),
        })
    }

    /// The steps, the innermost first, and how many of them come from the snapshot alone.
    pub fn walk(&self, snapshot: &Snapshot, memory: &Memory, guess: Guess) -> (Vec<Step>, usize) {
        let (steps, copied_steps) = Default::default();
        let mut walk = Walk { libdw: self.libdw, snapshot, memory, guess, steps, copied_steps };
        self.walk.set((&raw mut walk).cast());
        // SAFETY: libdw uses the walk only within this call. The call often reports an error for the end
        // of a whole stack, so the steps decide.
        unsafe {
            (self.libdw.dwfl_getthread_frames)(
                self.session,
                snapshot.thread,
                on_frame,
                self.walk.get(),
            )
        };
        let copied = walk.copied_steps.get().unwrap_or(walk.steps.len());
        (walk.steps, copied)
    }

    pub fn module_at(self: &Rc<Self>, address: u64) -> Option<Module> {
        let (mut start, mut end, none) = (0, 0, null_mut());
        // SAFETY: the session is ours. The second call takes a null module, and lends a C string.
        let (handle, path) = unsafe {
            let Libdw { dwfl_addrmodule, dwfl_module_info, .. } = self.libdw;
            let handle = dwfl_addrmodule(self.session, address);
            let name = dwfl_module_info(handle, none, &mut start, &mut end, none, none, none, none);
            (handle, owned_text(name)?)
        };
        // libdw puts the process id into the vDSO's name. It is left out, so that ranks' stacks compare
        // equal.
        let path = if path.starts_with("[vdso") { "[vdso]".to_owned() } else { path };
        let module = Module { handle, path, start, _process: self.clone() };
        (start..end).contains(&address).then_some(module)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // SAFETY: the session is ours, and no module of it is left.
        unsafe { (self.libdw.dwfl_end)(self.session) }
    }
}

/// Opens a file as the process sees it, which may be in a container, or replaced since it started.
fn open(name: &OsStr) -> Option<File> {
    let process = PathBuf::from(format!("/proc/{}", PID.load(Ordering::Relaxed)));
    let mut path = process.join("root").into_os_string();
    path.push(name);
    if fs::read_link(process.join("exe")).is_ok_and(|program| program == name) {
        path = process.join("exe").into();
    }
    // Opening a device that the process has mapped could disturb it.
    fs::metadata(&path).ok().filter(fs::Metadata::is_file).and_then(|_| File::open(&path).ok())
}

unsafe extern "C" fn find_elf(
    module: Opaque,
    _: Opaque,
    name: *const c_char,
    _: u64,
    file_name: *mut *mut c_char,
    elf: *mut Opaque,
) -> c_int {
    // SAFETY: libdw passes its module, a C string and two places for results, and frees the name.
    // The kernel maps one vDSO into all processes, so ours has that module's length. Its copy is leaked.
    catch_panic(|| unsafe {
        let (path, libdw) = (CStr::from_ptr(name).to_bytes(), LOADED.get()?);
        let vdso = libc::getauxval(libc::AT_SYSINFO_EHDR) as *const u8;
        if path.starts_with(b"[vdso") && !vdso.is_null() {
            let (mut start, mut end, none) = (0, 0, null_mut());
            (libdw.dwfl_module_info)(module, none, &mut start, &mut end, none, none, none, none);
            let image = std::slice::from_raw_parts(vdso, (end - start) as usize).to_vec().leak();
            *elf = (libdw.elf_memory)(image.as_mut_ptr(), image.len());
            return None;
        }
        let file = open(OsStr::from_bytes(path))?;
        *file_name = libc::strdup(name);
        Some(file.into_raw_fd())
    })
    .map_or(-1, |descriptor| descriptor.unwrap_or(-1))
}

/// libdw requires this callback, but does not use it, as we always name the thread.
unsafe extern "C" fn next_thread(_: Opaque, _: Opaque, _: *mut Opaque) -> c_int {
    catch_panic(|| 0).unwrap_or(0)
}

unsafe extern "C" fn get_thread(_: Opaque, _: c_int, walk: Opaque, argument: *mut Opaque) -> bool {
    // SAFETY: libdw passes the process's cell, and a place for the thread's argument.
    catch_panic(|| unsafe { *argument = *walk.cast::<Opaque>() }).is_ok()
}

unsafe extern "C" fn set_initial_registers(thread: Opaque, walk: Opaque) -> bool {
    // SAFETY: the argument is the walk that is under way, and libdw copies the registers.
    catch_panic(|| unsafe {
        let Walk { libdw, snapshot, guess, .. } = &*walk.cast::<Walk>();
        let (Registers { program_counter, stack_pointer, all: registers }, set) =
            (&snapshot.registers, libdw.dwfl_thread_state_registers);
        (libdw.dwfl_thread_state_register_pc)(thread, *program_counter);
        let link_register = registers.get(LINK_REGISTER).copied().or(guess.link_register);
        let has_set = match registers.len() {
            0 => {
                set(thread, POINTERS[0], 1, stack_pointer)
                    && guess.frame_pointer.is_none_or(|it| set(thread, POINTERS[1], 1, &it))
            }
            count => set(thread, 0, count as _, registers.as_ptr()),
        };
        has_set
            && link_register
                .is_none_or(|it| set(thread, LINK_REGISTER as _, 1, &without_signature(it)))
    })
    .unwrap_or(false)
}

unsafe extern "C" fn memory_read(_: Opaque, address: u64, word: *mut u64, cell: Opaque) -> bool {
    // SAFETY: libdw passes the process's cell, which holds the walk under way, and a place for the word.
    catch_panic(|| unsafe {
        let Walk { snapshot, memory, steps, copied_steps, .. } = &**cell.cast::<*const Walk>();
        let offset = address.checked_sub(snapshot.registers.stack_pointer);
        let copied = offset.and_then(|it| snapshot.stack.get(it as usize..)?.first_chunk());
        if offset.is_some() && copied.is_none() && copied_steps.get().is_none() {
            copied_steps.set(Some(steps.len()));
        }
        let read =
            copied.map(|bytes| u64::from_ne_bytes(*bytes)).or_else(|| memory.word(address).ok())?;
        // libdw follows nothing but addresses, and only its newest releases can strip a signature.
        *word = without_signature(read);
        Some(())
    })
    .is_ok_and(|read| read.is_some())
}

/// Returns 0 to go on.
unsafe extern "C" fn on_frame(frame: Opaque, walk: Opaque) -> c_int {
    // SAFETY: the argument is the walk that is under way. No reference to it is held across the call
    // of libdw, which may read memory.
    catch_panic(|| unsafe {
        let (walk, mut address, mut is_innermost) = (walk.cast::<Walk>(), 0, false);
        let frame_pc = (*walk).libdw.dwfl_frame_pc;
        if !frame_pc(frame, &mut address, &mut is_innermost) {
            return 1;
        }
        let register = |number| {
            let mut value = 0;
            (FRAME_REGISTER.get()?(frame, number as _, &mut value) == 0).then_some(value)
        };
        let (registers, steps) = (std::array::from_fn(register), &mut (*walk).steps);
        // A return address is that of the instruction after the call, perhaps on another line.
        let address = address.saturating_sub((!is_innermost).into());
        // libdw counts a signal's frame as innermost, and then also the frame that the signal has interrupted.
        let is_signal_frame = is_innermost && steps.last().is_some_and(|it| !it.is_signal_frame);
        steps.push(Step { address, is_signal_frame, registers });
        (steps.len() == MAX_DEPTH).into()
    })
    .unwrap_or(1)
}
