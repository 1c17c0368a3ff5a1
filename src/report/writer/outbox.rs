//! The Events that wait to be sent.

use std::{collections::HashMap, time::Instant};

use super::queue::{Kind, Queue};
use crate::{model::Key, report::events::Event};

/// Any more are dropped.
const MOST_UNSENT: usize = 5000;

#[derive(Default)]
pub struct Outbox {
    /// By the namespace of each Event's object and a serial number, so that the queue keeps their order.
    unsent: HashMap<Key, Event>,
    serial: u64,
}

impl Outbox {
    pub fn add(&mut self, event: Event, queue: &mut Queue) {
        if self.unsent.len() < MOST_UNSENT {
            self.serial += 1;
            let key = Key::new(event.object.namespace(), &format!("{:020}", self.serial));
            self.unsent.insert(key.clone(), event);
            queue.ask((Kind::Event, key), Instant::now());
        }
    }

    pub fn take(&mut self, key: &Key) -> Option<Event> {
        self.unsent.remove(key)
    }
}
