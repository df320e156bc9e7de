//! The functions, files and lines that an address stands for.

use std::ffi::{c_int, c_uint};
use std::ops::Range;
use std::ptr::null_mut;

use cpp_demangle::Symbol;
use flux_pmix_core::inspection::Frame;
use flux_pmix_libpmix::owned_text;

use crate::libdw::{Attribute, Die, Libdw};
use crate::process::Module;

const DW_TAG_INLINED_SUBROUTINE: c_int = 0x1d;
const DW_TAG_SUBPROGRAM: c_int = 0x2e;
/// `DW_LANG_Fortran77` to `DW_LANG_Fortran18`.
const FORTRAN: [c_int; 6] = [0x07, 0x08, 0x0e, 0x22, 0x23, 0x2d];
const DW_AT_NAME: c_uint = 0x03;
const DW_AT_CALL_FILE: c_uint = 0x58;
const DW_AT_CALL_LINE: c_uint = 0x59;
const DW_AT_LINKAGE_NAME: c_uint = 0x6e;

/// A function, and then those that were inlined into it.
pub fn calls_at(libdw: &Libdw, module: &Module, offset: u64) -> Vec<Frame> {
    let (address, mut calls) = (module.start + offset, Vec::new());
    let (mut file, mut line) = source_at(libdw, module, address);
    for call_site in inlined_at(libdw, module, address) {
        calls.push(Frame { function: call_site.function, file, line });
        (file, line) = (call_site.file, call_site.line);
    }
    let symbol = function_at(libdw, module, offset).map(|function| function.symbol);
    let function = name_in_fortran(libdw, module, address).or(symbol.map(demangled));
    let function = function.unwrap_or_else(|| format!("{}+{offset:#x}", module.file_name()));
    calls.push(Frame { function, file, line });
    calls.reverse();
    calls
}

/// The name of a Fortran procedure, from the debugging data. Symbols will not do, as each compiler mangles
/// them in its own way, such as `MAIN__` for any program.
fn name_in_fortran(libdw: &Libdw, module: &Module, address: u64) -> Option<String> {
    let (mut bias, mut scopes) = (0, null_mut());
    // SAFETY: the module is alive and owns the unit and the name. The array is ours to free, and has
    // the length returned.
    unsafe {
        let unit = (libdw.dwfl_module_addrdie)(module.handle, address, &mut bias);
        if unit.is_null() || !FORTRAN.contains(&(libdw.dwarf_srclang)(unit)) {
            return None;
        }
        let mut innermost = null_mut();
        if (libdw.dwarf_getscopes)(unit, address - bias, &mut innermost) <= 0 {
            return None;
        }
        let count = (libdw.dwarf_getscopes_die)(innermost, &mut scopes);
        let mut dies = (0..count.max(0) as usize).map(|place| scopes.add(place));
        let procedure = dies.find(|&die| (libdw.dwarf_tag)(die) == DW_TAG_SUBPROGRAM);
        let name = procedure.and_then(|die| owned_text((libdw.dwarf_diename)(die)));
        libc::free(innermost.cast());
        libc::free(scopes.cast());
        name
    }
}

pub fn demangled(name: String) -> String {
    // gfortran's name for a procedure of a module is `__MODULE_MOD_NAME`.
    if let Some((_, procedure)) = name.strip_prefix("__").and_then(|rest| rest.split_once("_MOD_"))
    {
        return procedure.to_owned();
    }
    // A short C name may happen to spell a C++ type.
    let symbol = name.starts_with("_Z").then(|| Symbol::new(&name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle().ok()).unwrap_or(name)
}

#[derive(Clone)]
pub struct Function {
    pub symbol: String,
    /// Its offsets in the module.
    pub code: Range<u64>,
}

pub fn function_at(libdw: &Libdw, module: &Module, offset_in_module: u64) -> Option<Function> {
    let address = module.start + offset_in_module;
    // SAFETY: all zeros is a valid symbol. The module is alive, and lends the name.
    let (name, offset, size) = unsafe {
        let (mut offset, mut symbol, none) = (0, std::mem::zeroed(), null_mut());
        let describe = libdw.dwfl_module_addrinfo;
        let name = describe(module.handle, address, &mut offset, &mut symbol, none, none, none);
        (owned_text(name)?, offset, symbol.st_size)
    };
    // In a stripped file the nearest symbol is often another function's. A version follows the `@`.
    let symbol = name.split('@').next().filter(|_| offset < size)?.to_owned();
    let start = offset_in_module.checked_sub(offset)?;
    Some(Function { symbol, code: start..start.saturating_add(size) })
}

fn source_at(libdw: &Libdw, module: &Module, address: u64) -> (Option<String>, Option<u32>) {
    let (mut line, none) = (0, null_mut());
    // SAFETY: the module is alive, and lends the name. The second call takes a null row.
    let file = unsafe {
        let row = (libdw.dwfl_module_getsrc)(module.handle, address);
        owned_text((libdw.dwfl_lineinfo)(row, none, &mut line, none, none, none))
    };
    (file, (line > 0).then_some(line as u32))
}

/// The inlined functions, the innermost first, each with the place that it is called from.
fn inlined_at(libdw: &Libdw, module: &Module, address: u64) -> Vec<Frame> {
    let (mut bias, mut innermost, mut scopes, mut files) = (0, null_mut(), null_mut(), null_mut());
    // SAFETY: the module is alive and owns the unit and the strings. The two arrays are ours to free,
    // and have the lengths returned. libdw's readers of attributes and files take null.
    unsafe {
        let unit = (libdw.dwfl_module_addrdie)(module.handle, address, &mut bias);
        if unit.is_null() || (libdw.dwarf_getscopes)(unit, address - bias, &mut innermost) <= 0 {
            return Vec::new();
        }
        // `dwarf_getscopes` follows an inlined function to its definition, and this call to its caller.
        let count = (libdw.dwarf_getscopes_die)(innermost, &mut scopes);
        (libdw.dwarf_getsrcfiles)(unit, &mut files, &mut 0);
        let string = |die: *mut Die, name| {
            let mut attribute = Attribute::default();
            let found = (libdw.dwarf_attr_integrate)(die, name, &mut attribute);
            owned_text((libdw.dwarf_formstring)(found))
        };
        let number = |die: *mut Die, name| {
            let (mut attribute, mut value) = (Attribute::default(), 0);
            let found = (libdw.dwarf_attr_integrate)(die, name, &mut attribute);
            ((libdw.dwarf_formudata)(found, &mut value) == 0).then_some(value)
        };
        let dies = (0..count.max(0) as usize).map(|place| scopes.add(place));
        let inlined = dies.filter(|&die| (libdw.dwarf_tag)(die) == DW_TAG_INLINED_SUBROUTINE);
        let calls = inlined.map(|die| Frame {
            function: string(die, DW_AT_LINKAGE_NAME)
                .filter(|name| name.starts_with("_Z"))
                .or_else(|| string(die, DW_AT_NAME))
                .map_or("(inlined)".into(), demangled),
            file: number(die, DW_AT_CALL_FILE).and_then(|index| {
                owned_text((libdw.dwarf_filesrc)(files, index as usize, null_mut(), null_mut()))
            }),
            line: number(die, DW_AT_CALL_LINE).map(|line| line as u32),
        });
        let calls = calls.collect();
        libc::free(innermost.cast());
        libc::free(scopes.cast());
        calls
    }
}
