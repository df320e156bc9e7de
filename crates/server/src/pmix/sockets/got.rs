//! Redirects libpmix's calls of a few functions, and nobody else's, by rewriting the slots in
//! its global offset table.

use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use elf::endian::NativeEndian;
use elf::{ElfStream, abi};
use nix::sys::mman::{ProtFlags, mprotect};
use nix::unistd::{SysconfVar, sysconf};

/// A function that libpmix imports, and what is to be called in its place.
pub struct Redirect {
    pub name: &'static CStr,
    pub original: *const c_void,
    pub replacement: *const c_void,
}

/// Redirects all the functions, or none.
///
/// # Safety
/// `inside` points into a library that stays loaded and in which no thread runs. Each replacement
/// has the signature of the function that it replaces.
pub unsafe fn redirect(inside: *const c_void, redirects: &[Redirect]) -> Result<()> {
    // SAFETY: all zeros is a valid Dl_info, and on success its name is the loader's C string.
    let (path, base) = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        ensure!(libc::dladdr(inside, &mut info) != 0, "the loader does not know libpmix");
        (OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()), info.dli_fbase)
    };
    let mut elf = ElfStream::<NativeEndian, _>::open_stream(File::open(path)?)?;
    let relro = elf.segments().iter().find(|segment| segment.p_type == abi::PT_GNU_RELRO).copied();

    let mut patches = Vec::new();
    for (offsets, &Redirect { name, original, replacement }) in
        slots(&mut elf, redirects)?.iter().zip(redirects)
    {
        ensure!(!offsets.is_empty(), "{} does not import {name:?}", path.display());
        for &offset in offsets {
            let slot = base.wrapping_byte_add(offset).cast::<*const c_void>();
            // SAFETY: dladdr takes any address. The slot is read only once it is
            // known to lie in the library, in case the file has been replaced since it was loaded.
            let bound = unsafe {
                let mut info: libc::Dl_info = std::mem::zeroed();
                libc::dladdr(slot.cast(), &mut info) != 0
                    && info.dli_fbase == base
                    && slot.read_unaligned() == original
            };
            ensure!(bound, "{} reaches {name:?} in an unknown way", path.display());
            patches.push((slot, replacement));
        }
    }

    let page = sysconf(SysconfVar::PAGE_SIZE)?.context("no page size")? as usize;
    // The loader makes the whole pages of this segment read-only.
    let bounds = relro.map_or([0, 0], |relro| [relro.p_vaddr, relro.p_vaddr + relro.p_memsz]);
    let [start, end] = bounds.map(|offset| offset as usize / page * page);
    let protect = |flags| match NonNull::new(base.wrapping_byte_add(start)) {
        // SAFETY: these pages are the library's own data, and stay readable.
        Some(pages) if end > start => unsafe { mprotect(pages, end - start, flags) },
        _ => Ok(()),
    };
    protect(ProtFlags::PROT_READ | ProtFlags::PROT_WRITE).context("mprotect")?;
    for (slot, replacement) in patches {
        // SAFETY: the slot is writable now and holds a function of the replacement's signature.
        unsafe { slot.write(replacement) };
    }
    // The redirects are in place even if the pages stay writable.
    let _ = protect(ProtFlags::PROT_READ);
    Ok(())
}

/// For each function, the offsets of the slots that the loader fills with its address. These are
/// JUMP_SLOT or GLOB_DAT relocations, depending on how the library was linked.
fn slots(
    elf: &mut ElfStream<NativeEndian, File>,
    redirects: &[Redirect],
) -> Result<Vec<Vec<usize>>> {
    let mut relocations = Vec::new();
    for section in elf.section_headers().clone().iter().filter(|s| s.sh_type == abi::SHT_RELA) {
        let named = elf.section_data_as_relas(section)?.filter(|relocation| relocation.r_sym != 0);
        relocations.extend(named.map(|relocation| (relocation.r_sym, relocation.r_offset)));
    }
    let (symbols, names) = elf.dynamic_symbol_table()?.context("libpmix has no symbols")?;
    let mut slots = vec![Vec::new(); redirects.len()];
    for (symbol, offset) in relocations {
        let symbol = symbols.get(symbol as usize)?;
        if symbol.is_undefined() {
            let name = names.get_raw(symbol.st_name as usize)?;
            if let Some(place) = redirects.iter().position(|wanted| wanted.name.to_bytes() == name)
            {
                slots[place].push(offset as usize);
            }
        }
    }
    Ok(slots)
}
