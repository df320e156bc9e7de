//! Stands in for Flux's brokers: how long a message takes, and who carries how much.

use std::time::Duration;

use bytes::Bytes;

use super::*;

/// Until when a broker's link is taken, in each direction.
#[derive(Default)]
pub struct Link {
    sending: Time,
    receiving: Time,
}

impl Simulator {
    pub(super) fn carry(&mut self, from: Address, to: Address, message: Bytes) {
        if !self.nodes.contains_key(&to) {
            return;
        }
        for end in [from, to] {
            let load = self.loads.entry(end).or_default();
            (load.messages, load.bytes) = (load.messages + 1, load.bytes + message.len() as u64);
            load.largest_message = load.largest_message.max(message.len());
        }
        let arrival = match self.latency_per_link {
            Some(latency) => self.cross_links(from.node, to.node, message.len(), latency),
            None => self.now + self.max_latency.mul_f64(self.rng.f64()),
        };
        let last = self.last_arrival.entry((from, to)).or_default();
        *last = (*last).max(arrival);
        let delay = *last - self.now;
        self.after(delay, to, Input::Received(message));
    }

    /// Each broker on the way takes the whole message in before it sends it on.
    fn cross_links(&mut self, from: u32, to: u32, bytes: usize, latency: Duration) -> Time {
        let mut time = self.now;
        for hop in self.route(from, to).windows(2) {
            if let Some(bandwidth) = self.bandwidth {
                let transfer = Duration::from_secs_f64(bytes as f64 / bandwidth);
                let sender = self.links.entry(hop[0]).or_default();
                sender.sending = sender.sending.max(time) + transfer;
                let sent = sender.sending;
                let receiver = self.links.entry(hop[1]).or_default();
                receiver.receiving = sent.max(receiver.receiving + transfer);
                time = receiver.receiving;
            }
            time += latency;
        }
        time
    }

    fn route(&self, from: u32, to: u32) -> Vec<u32> {
        let (mut up, mut down) = (vec![from], vec![to]);
        while up.last() != down.last() {
            // A broker's parent has a lower number.
            let deeper = if up.last() > down.last() { &mut up } else { &mut down };
            deeper.push(self.overlay.parent(*deeper.last().unwrap()).unwrap());
        }
        up.extend(down.iter().rev().skip(1));
        up
    }
}
