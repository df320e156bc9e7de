//! A process as libdw sees it: its files, and the walk from a snapshot to the return addresses.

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
use flux_pmix_inspect::Snapshot;
use flux_pmix_libpmix::{catch_panic, owned_text};

use crate::libdw::{FileCallbacks, LOADED, Libdw, Opaque, ThreadCallbacks};
use crate::memory::Memory;

/// The most frames that are unwound, as a rank may hang in endless recursion.
pub const MAX_DEPTH: usize = 256;

/// How many guesses at the frame pointer of a sleeping thread [`Process::unwind`] tries.
const FRAMES_TRIED: usize = 64;

/// DWARF's numbers for the stack pointer and the frame pointer.
const POINTERS: [c_int; 2] = if cfg!(target_arch = "aarch64") { [31, 29] } else { [7, 6] };

pub fn words_of(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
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
    /// A guess, for a sleeping thread: the kernel does not show its frame pointer.
    frame_pointer: u64,
    addresses: Vec<u64>,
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

    /// An address within each call, the innermost first.
    ///
    /// Unoptimized code cannot be unwound without its frame pointer, which the snapshot of a sleeping
    /// thread lacks. So stack slots are tried as the frame pointer, from the lowest up, until one gives a
    /// walk that reaches the thread's beginning.
    pub fn unwind(self: &Rc<Self>, snapshot: &Snapshot, memory: &Memory) -> Result<Vec<u64>> {
        let mut addresses = self.walk(snapshot, memory, 0);
        if snapshot.registers.is_empty() && !self.is_whole(&addresses) {
            let words = words_of(&snapshot.stack);
            let slots = (snapshot.stack_pointer..).step_by(8).zip(words.windows(2));
            let frames = slots.filter(|(_, pair)| self.module_at(pair[1]).is_some());
            let mut walks =
                frames.take(FRAMES_TRIED).map(|(slot, _)| self.walk(snapshot, memory, slot));
            addresses = walks
                .find(|walk| walk.len() > addresses.len() && self.is_whole(walk))
                .unwrap_or(addresses);
        }
        ensure!(!addresses.is_empty(), self.libdw.last_error());
        Ok(addresses)
    }

    /// Whether a walk has reached the thread's beginning. Every thread begins in the C library, which in
    /// the main thread is called from the program's entry point.
    fn is_whole(self: &Rc<Self>, addresses: &[u64]) -> bool {
        let is_of_libc = |&address: &u64| {
            self.module_at(address).is_some_and(|it| {
                ["libc.", "libc-", "libpthread"].iter().any(|name| it.file_name().starts_with(name))
            })
        };
        match addresses {
            _ if addresses.len() == MAX_DEPTH => true,
            [calls @ .., outer, _] => {
                is_of_libc(outer)
                    && !calls.iter().all(is_of_libc)
                    && addresses.iter().all(|&it| self.module_at(it).is_some())
            }
            _ => false,
        }
    }

    fn walk(&self, snapshot: &Snapshot, memory: &Memory, frame_pointer: u64) -> Vec<u64> {
        let mut walk =
            Walk { libdw: self.libdw, snapshot, memory, frame_pointer, addresses: Vec::new() };
        self.walk.set((&raw mut walk).cast());
        // SAFETY: libdw uses the walk only within this call. The call often reports an error for the end
        // of a whole stack, so the addresses decide.
        unsafe {
            (self.libdw.dwfl_getthread_frames)(
                self.session,
                snapshot.thread,
                on_frame,
                self.walk.get(),
            )
        };
        walk.addresses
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
        let Walk { libdw, snapshot, frame_pointer, .. } = &*walk.cast::<Walk>();
        let (registers, set) = (&snapshot.registers, libdw.dwfl_thread_state_registers);
        (libdw.dwfl_thread_state_register_pc)(thread, snapshot.program_counter);
        match registers.len() {
            0 => {
                set(thread, POINTERS[0], 1, &snapshot.stack_pointer)
                    && set(thread, POINTERS[1], 1, frame_pointer)
            }
            count => set(thread, 0, count as _, registers.as_ptr()),
        }
    })
    .unwrap_or(false)
}

unsafe extern "C" fn memory_read(_: Opaque, address: u64, word: *mut u64, cell: Opaque) -> bool {
    // SAFETY: libdw passes the process's cell, which holds the walk under way, and a place for the word.
    catch_panic(|| unsafe {
        let Walk { snapshot, memory, .. } = &**cell.cast::<*const Walk>();
        let offset = address.wrapping_sub(snapshot.stack_pointer) as usize;
        let copied = snapshot.stack.get(offset..).and_then(<[u8]>::first_chunk);
        *word =
            copied.map(|bytes| u64::from_ne_bytes(*bytes)).or_else(|| memory.word(address).ok())?;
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
        let addresses = &mut (*walk).addresses;
        // A return address is that of the instruction after the call, perhaps on another line.
        addresses.push(address.saturating_sub((!is_innermost).into()));
        (addresses.len() == MAX_DEPTH).into()
    })
    .unwrap_or(1)
}
