//! Looks up the lines that Open MPI writes at a crash, such as `[node:77] [ 1] ./app(solve+0x1d)[0x401d]`.

use std::path::PathBuf;

use flux_pmix_core::inspection::Frame;

use crate::libdw::Libdw;
use crate::owner::Owner;
use crate::process::Process;
use crate::symbols;
use crate::types::Symbols;

/// The frames of the trace that are in the program's own code, the innermost first.
pub fn frames(libdw: &'static Libdw, trace: &str, directories: &[PathBuf]) -> Vec<Frame> {
    let lines = trace.lines().filter_map(|line| line.split_once("] [")?.1.split_once("] "));
    // Frame 0 is the return from the signal's handler, and 1 the instruction that has failed. So all but
    // frame 1 are return addresses.
    let calls = lines
        .filter_map(|(number, place)| calls_at(libdw, place, number.trim() != "1", directories));
    calls.flat_map(|calls| calls.into_iter().rev()).collect()
}

fn calls_at(
    libdw: &'static Libdw,
    place: &str,
    is_return: bool,
    directories: &[PathBuf],
) -> Option<Vec<Frame>> {
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let (place, address) = place.strip_suffix(']')?.rsplit_once('[')?;
    let (path, within) = place
        .trim_end()
        .strip_suffix(')')
        .and_then(|place| place.rsplit_once('('))
        .unwrap_or((place, ""));
    let file = directories.iter().map(|dir| dir.join(path)).find(|file| file.is_file())?;
    if !matches!(Owner::of_file(file.to_str()?, false), Owner::Library | Owner::Package) {
        return None;
    }
    let module = Process::module_of_file(libdw, &file)?;
    let address = match within.rsplit_once('+') {
        Some(("", offset)) => hex(offset)?,
        Some((function, offset)) => Symbols::of(libdw, &module, &[function])
            .offset(function)
            .ok()?
            .checked_add(hex(offset)?)?,
        // A program that is not position-independent runs where it was linked for.
        None => hex(address)?,
    };
    Some(symbols::calls_at(libdw, &module, address.checked_sub(is_return.into())?))
}
