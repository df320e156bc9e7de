//! Directives that a caller marks as required: PMIx has a host meet them or refuse the request.

use std::ffi::CStr;

use crate::model::{Level, Refusal};
use crate::pmix::inbox::{Upcall, post};
use crate::pmix::values::view::View;

/// `met` are the directives that we or libpmix carry out for this `call`.
pub fn check_required(call: &str, directives: View, met: &[&CStr]) -> Result<(), Refusal> {
    let is_met = |key: &String| met.iter().any(|known| known.to_bytes() == key.as_bytes());
    let Some(key) = directives.required_keys().find(|key| !is_met(key)) else { return Ok(()) };
    let text = format!("refused {call}: its required directive {key} is not supported");
    post(Upcall::Log(Level::Error, text));
    Err(Refusal::NotSupported)
}
