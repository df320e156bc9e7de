//! Frees the copy of each rank's data that libpmix leaks as it stores a fence's result; see
//! `Quirk::LeaksCollectedData`.
//!
//! One callback of libpmix's allocates and fills these copies, in the order of the result. So a block that
//! has the size and the content of the next rank's data is its copy, and libpmix is done with the one
//! before. A libpmix that has been mended frees the copies itself, and a sweep then leaves them alone.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_short, c_void};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::{self, NonNull};

use anyhow::Result;
use bytes::Bytes;

use super::got::{self, Redirect};
use super::libevent::Callback;
use crate::model::contribution::rank_objects;
use crate::pmix::guard::catch_panic;
use crate::pmix::library::Library;
use crate::pmix::quirks::Quirk;

struct Sweep {
    result: Bytes,
    /// Where the ranks' data is whose copies have yet to be seen, the next one last.
    awaited: Vec<Range<usize>>,
    /// libpmix's newest block, if it has the size of the next copy. A copy is filled before another block
    /// is allocated.
    candidate: Option<NonNull<u8>>,
    /// The copy that libpmix is reading.
    copy: Option<NonNull<u8>>,
}

thread_local! {
    /// These have no destructor, as libpmix frees memory until its threads end.
    static TO_QUEUE: ManuallyDrop<Cell<Option<Sweep>>> = const { ManuallyDrop::new(Cell::new(None)) };
    static RUNNING: ManuallyDrop<RefCell<Option<Sweep>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Without this, a sweep finds nothing.
pub fn redirect_allocator(library: &Library) -> Result<()> {
    let redirects = [
        Redirect { name: c"malloc", original: libc::malloc as _, replacement: malloc as _ },
        Redirect { name: c"realloc", original: libc::realloc as _, replacement: realloc as _ },
        Redirect { name: c"free", original: libc::free as _, replacement: free as _ },
    ];
    // SAFETY: the library stays loaded and has no thread yet. The signatures are libc's.
    unsafe { got::redirect(library.api.PMIx_server_setup_fork as _, &redirects) }
}

/// Sweeps after the callback that libpmix queues during `answer` to store this result of a fence.
pub fn sweeping(result: &Bytes, answer: impl FnOnce()) {
    if Library::loaded().is_some_and(|library| Quirk::LeaksCollectedData.affects(library.version)) {
        TO_QUEUE.with(|sweep| sweep.set(Sweep::of(result)));
    }
    answer();
    TO_QUEUE.with(|sweep| sweep.take());
}

/// What to queue in place of a callback that libpmix is queueing for its own thread.
pub fn wrap_queued(callback: Callback) -> Callback {
    unsafe extern "C" fn store(descriptor: c_int, kinds: c_short, boxed: *mut c_void) {
        catch_panic((), || {
            // SAFETY: the pointer was made below from this box, and a queued callback runs once.
            let (sweep, callback) = *unsafe { Box::from_raw(boxed.cast::<(Sweep, Callback)>()) };
            RUNNING.with(|running| running.replace(Some(sweep)));
            // SAFETY: this is the call that libpmix has asked libevent for.
            unsafe { (callback.function)(descriptor, kinds, callback.argument) };
            if let Some(mut sweep) = RUNNING.with(|running| running.take()) {
                sweep.examine_candidate();
                sweep.go_on_to(None);
            }
        })
    }
    TO_QUEUE.with(|sweep| sweep.take()).map_or(callback, |sweep| Callback {
        function: store,
        argument: Box::into_raw(Box::new((sweep, callback))).cast(),
    })
}

impl Sweep {
    /// `None` for a result of an unknown form, and where a value might be taken for the next rank's copy.
    fn of(result: &Bytes) -> Option<Self> {
        let objects = rank_objects(result).filter(|objects| !objects.is_empty())?;
        let holds_next = |pair: &[&[u8]]| pair[0].windows(pair[1].len()).any(|it| it == pair[1]);
        if objects.iter().any(|it| it.is_empty()) || objects.windows(2).any(holds_next) {
            return None;
        }
        let place = |object: &&[u8]| {
            let start = object.as_ptr().addr() - result.as_ptr().addr();
            start..start + object.len()
        };
        let awaited = objects.iter().rev().map(place).collect();
        Some(Self { result: result.clone(), awaited, candidate: None, copy: None })
    }

    fn next(&self) -> Option<&[u8]> {
        self.result.get(self.awaited.last()?.clone())
    }

    fn examine_candidate(&mut self) {
        let (Some(candidate), Some(next)) = (self.candidate.take(), self.next()) else { return };
        // SAFETY: the candidate has this size, and libpmix has not freed it.
        if unsafe { libc::memcmp(candidate.as_ptr().cast(), next.as_ptr().cast(), next.len()) } == 0
        {
            self.awaited.pop();
            self.go_on_to(Some(candidate));
        }
    }

    fn go_on_to(&mut self, next: Option<NonNull<u8>>) {
        if let Some(copy) = std::mem::replace(&mut self.copy, next) {
            // SAFETY: the block is from malloc and has not been freed. Only a rank's copy has its content,
            // and libpmix keeps no pointer to that once it has gone on to the next rank or finished.
            unsafe { libc::free(copy.as_ptr().cast()) };
        }
    }

    fn on_allocated(&mut self, block: *mut c_void, size: usize) {
        self.examine_candidate();
        let is_next_size = self.next().is_some_and(|next| next.len() == size);
        self.candidate = NonNull::new(block.cast()).filter(|_| is_next_size);
        if let Some(candidate) = self.candidate {
            // SAFETY: the block is new and not empty. No copy starts with 0, so what an earlier one has
            // left in this memory cannot pass for the next.
            unsafe { candidate.write(0) };
        }
    }

    fn on_released(&mut self, block: *mut c_void) {
        for known in [&mut self.candidate, &mut self.copy] {
            known.take_if(|known| known.as_ptr() == block.cast());
        }
    }
}

fn with_running(body: impl FnOnce(&mut Sweep)) {
    RUNNING.with(|running| running.borrow_mut().as_mut().map(body));
}

unsafe extern "C" fn malloc(size: usize) -> *mut c_void {
    catch_panic(ptr::null_mut(), || {
        // SAFETY: malloc takes any size.
        let block = unsafe { libc::malloc(size) };
        with_running(|sweep| sweep.on_allocated(block, size));
        block
    })
}

unsafe extern "C" fn realloc(block: *mut c_void, size: usize) -> *mut c_void {
    catch_panic(ptr::null_mut(), || {
        with_running(|sweep| sweep.on_released(block));
        // SAFETY: these are the arguments that libpmix meant for realloc.
        unsafe { libc::realloc(block, size) }
    })
}

unsafe extern "C" fn free(block: *mut c_void) {
    catch_panic((), || {
        with_running(|sweep| sweep.on_released(block));
        // SAFETY: this is the block that libpmix meant to free.
        unsafe { libc::free(block) }
    })
}
