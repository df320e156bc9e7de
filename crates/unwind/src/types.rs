//! Where a library keeps its variables, and how its structures are laid out, by its own debugging data.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_uint};
use std::ptr::null_mut;

use anyhow::{Context, Result};

use crate::libdw::{Attribute, Die, Libdw};
use crate::process::Module;

const DW_TAG_STRUCTURE_TYPE: c_int = 0x13;
const DW_AT_DATA_MEMBER_LOCATION: c_uint = 0x38;
const DW_AT_TYPE: c_uint = 0x49;

/// A library's defined symbols, each with its offset from the library's start and its size.
pub struct Symbols(HashMap<String, (u64, u64)>);

impl Symbols {
    /// Reads the symbols whose names begin with one of `starts`.
    pub fn of(libdw: &Libdw, module: &Module, starts: &[&str]) -> Self {
        // SAFETY: the module is alive.
        let count = unsafe { (libdw.dwfl_module_getsymtab)(module.handle) };
        let symbols = (0..count).filter_map(|index| {
            // SAFETY: all zeros is a valid symbol. The module is alive, and lends the name or gives null.
            let (name, address, symbol) = unsafe {
                let (mut symbol, mut address, none): (libc::Elf64_Sym, _, _) =
                    (std::mem::zeroed(), 0, null_mut());
                let name = (libdw.dwfl_module_getsym_info)(
                    module.handle,
                    index,
                    &mut symbol,
                    &mut address,
                    none,
                    none,
                    none,
                );
                (name.as_ref().map(|name| CStr::from_ptr(name))?.to_str().ok()?, address, symbol)
            };
            let is_wanted =
                symbol.st_shndx != 0 && starts.iter().any(|start| name.starts_with(start));
            is_wanted
                .then(|| (name.to_owned(), (address.wrapping_sub(module.start), symbol.st_size)))
        });
        Self(symbols.collect())
    }

    pub fn offset(&self, name: &str) -> Result<u64> {
        self.0
            .get(name)
            .map(|&(offset, _)| offset)
            .with_context(|| format!("there is no symbol {name}"))
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        self.0
            .get(name)
            .map(|&(_, size)| size)
            .with_context(|| format!("there is no symbol {name}"))
    }
}

/// The debugging data of a C structure in a module. The module must outlive it.
#[derive(Clone, Copy)]
pub struct Structure<'a> {
    libdw: &'a Libdw,
    die: Die,
}

impl<'a> Structure<'a> {
    pub fn named(libdw: &'a Libdw, module: &'a Module, name: &str) -> Result<Self> {
        let next = |unit: *mut Die| {
            // SAFETY: the module is alive and owns its units. Null asks for the first.
            Some(unsafe { (libdw.dwfl_module_nextcu)(module.handle, unit, &mut 0) })
                .filter(|next| !next.is_null())
        };
        let units = std::iter::successors(next(null_mut()), |&unit| next(unit))
            // SAFETY: a unit that libdw has returned is valid.
            .map(|unit| Self { libdw, die: unsafe { *unit } });
        let is_it = |it: &Self| {
            // SAFETY: the entry is one of the module's.
            let tag = unsafe { (libdw.dwarf_tag)(&mut { it.die }) };
            tag == DW_TAG_STRUCTURE_TYPE && it.name() == Some(name) && it.size() > 0
        };
        units
            .flat_map(Self::children)
            .find(is_it)
            .with_context(|| format!("there is no type {name}"))
    }

    fn children(self) -> impl Iterator<Item = Self> {
        let step = move |how: unsafe extern "C" fn(*mut Die, *mut Die) -> c_int, mut from: Die| {
            let mut die = Die::default();
            // SAFETY: the entry is one of the module's, and the call only writes the other.
            (unsafe { how(&mut from, &mut die) } == 0).then_some(Self { die, ..self })
        };
        std::iter::successors(step(self.libdw.dwarf_child, self.die), move |last| {
            step(self.libdw.dwarf_siblingof, last.die)
        })
    }

    fn name(&self) -> Option<&'a str> {
        // SAFETY: the entry is one of the module's, which lends the name or gives null.
        unsafe {
            (self.libdw.dwarf_diename)(&mut { self.die }).as_ref().map(|name| CStr::from_ptr(name))
        }?
        .to_str()
        .ok()
    }

    /// The size in bytes, or 0 if the structure is only declared.
    pub fn size(&self) -> u64 {
        // SAFETY: the entry is one of the module's.
        unsafe { (self.libdw.dwarf_bytesize)(&mut { self.die }) }.try_into().unwrap_or(0)
    }

    /// The offset of a member, or of a member's member as in `recv.tag.sn`.
    pub fn offset(&self, path: &str) -> Result<u64> {
        self.member(path).map(|(offset, _)| offset)
    }

    /// The offset of a member, and its type.
    pub fn member(&self, path: &str) -> Result<(u64, Self)> {
        let step = |(offset, within): (u64, Self), name| {
            within.direct_member(name, 0).map(|(inner, kind)| (offset + inner, kind))
        };
        path.split('.')
            .try_fold((0, *self), step)
            .with_context(|| format!("there is no member {path}"))
    }

    /// Finds a member by name, also within anonymous unions and structures.
    fn direct_member(self, name: &str, depth: u32) -> Option<(u64, Self)> {
        self.children()
            .filter(|member| member.name().map_or(depth < 8, |known| known == name))
            .find_map(|mut member| {
                let (libdw, mut attribute, mut offset, mut die) =
                    (self.libdw, Attribute::default(), 0, Die::default());
                // SAFETY: the entries are the module's. libdw's readers of attributes take null.
                unsafe {
                    (libdw.dwarf_formudata)(
                        (libdw.dwarf_attr_integrate)(
                            &mut member.die,
                            DW_AT_DATA_MEMBER_LOCATION,
                            &mut attribute,
                        ),
                        &mut offset,
                    );
                    let kind =
                        (libdw.dwarf_attr_integrate)(&mut member.die, DW_AT_TYPE, &mut attribute);
                    let mut declared = *(libdw.dwarf_formref_die)(kind, &mut die).as_ref()?;
                    (libdw.dwarf_peel_type)(&mut declared, &mut die);
                }
                let kind = Self { die, ..self };
                let (inner, kind) = if member.name().is_some() {
                    (0, kind)
                } else {
                    kind.direct_member(name, depth + 1)?
                };
                Some((offset + inner, kind))
            })
    }
}
