//! A further connection to the broker, which is opened on one thread and then used by one other alone.
//!
//! A shell's thread must not wait for a `Future`. Each such wait makes a reactor, which reads the
//! environment, and the shell changes that while libpmix starts. So it sends and receives plain messages.

use std::ffi::c_int;
use std::ptr;

use anyhow::Result;
use serde_json::json;

use super::broker::{ANY_BROKER, Broker};
use super::call::{c_text, checked};
use super::library::flux;
use super::sys::*;

pub struct SpareBroker(Broker);

// SAFETY: a handle belongs to no thread, and nothing else has this one.
unsafe impl Send for SpareBroker {}

/// A message that we hold a reference to.
pub struct Message(*mut flux_msg_t);

impl SpareBroker {
    /// With a `service`, registers that name. Read its requests with [`Broker::next_request`].
    pub fn open(service: Option<&str>) -> Result<Self> {
        let broker = Broker::connect(None)?;
        if let Some(service) = service {
            broker.ask("service.add", ANY_BROKER, &json!({ "service": service }))?;
        }
        Ok(Self(broker))
    }

    pub fn into_broker(self) -> Broker {
        self.0
    }

    /// Nothing but their order ties responses to such requests, so send them all to one service.
    pub fn send(&self, topic: &str, broker: u32, bytes: &[u8]) -> Result<()> {
        let (topic, start, length) = (c_text(topic), bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the handle is valid, the topic and bytes are copied, and the new message is ours.
        unsafe {
            let request =
                Message(checked!(flux().flux_request_encode_raw(topic.as_ptr(), start, length))?);
            checked!(flux().flux_msg_set_nodeid(request.0, broker))?;
            checked!(flux().flux_send(self.0.0, request.0, 0)).map(drop)
        }
    }

    /// Blocks.
    pub fn next_response(&self) -> Result<Message> {
        self.receive(0)
    }

    /// The responses that have come so far.
    pub fn arrived_responses(&self) -> impl Iterator<Item = Message> {
        std::iter::from_fn(|| self.receive(ABI_O_NONBLOCK).ok())
    }

    fn receive(&self, flags: u32) -> Result<Message> {
        let typemask = ABI_MSGTYPE_RESPONSE as c_int;
        let responses = abi_match { typemask, matchtag: 0, topic_glob: ptr::null() };
        // SAFETY: the handle is valid, and the message that it returns is ours.
        unsafe { checked!(flux().flux_recv(self.0.0, responses, flags as c_int)) }.map(Message)
    }
}

impl Message {
    /// A response's payload, or the error with which its request was refused.
    pub fn answer(&self) -> Result<&[u8]> {
        let (topic, mut start, mut length) = (ptr::null_mut(), ptr::null(), 0);
        // SAFETY: the message is valid, and lends its payload for as long as it is.
        unsafe {
            checked!(flux().flux_response_decode_raw(self.0, topic, &mut start, &mut length))?;
            Ok(if start.is_null() { &[] } else { std::slice::from_raw_parts(start.cast(), length) })
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and is given up once.
        unsafe { (flux().flux_msg_decref)(self.0) }
    }
}
