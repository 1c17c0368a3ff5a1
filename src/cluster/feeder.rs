//! Applies a watch's changes to the index.

use super::{
    slim,
    watch::{Change, Watched, logged},
};
use crate::index::{Doubt, Index, Key, Shared};
use futures::StreamExt;
use kube::{Api, Resource, runtime::watcher};
use std::collections::BTreeSet;

/// Applies one kind's events to the index.
pub struct Feeder<Keys, Set> {
    list: Doubt,
    keys: Keys,
    set: Set,
    /// An object deleted while we were not watching gives no event: it is one that a new list leaves out.
    unlisted: BTreeSet<Key>,
}

impl<Keys: Fn(&Index) -> BTreeSet<Key>, Set> Feeder<Keys, Set> {
    pub fn new<K>(list: Doubt, keys: Keys, set: Set) -> Self
    where
        Set: Fn(&mut Index, Key, Option<K>),
    {
        Self { list, keys, set, unlisted: BTreeSet::new() }
    }

    pub fn apply<K: Resource>(&mut self, index: &mut Index, event: Change<K>)
    where
        Set: Fn(&mut Index, Key, Option<K>),
    {
        match event {
            Change::Listing => {
                index.set_doubt(self.list, true);
                self.unlisted = (self.keys)(index);
            }
            Change::Applied(object) => {
                let key = slim::key(&object);
                self.unlisted.remove(&key);
                (self.set)(index, key, Some(object));
            }
            Change::Deleted(object) => (self.set)(index, slim::key(&object), None),
            Change::Behind => index.set_doubt(self.list, true),
            Change::CaughtUp => index.set_doubt(self.list, false),
            Change::Listed => {
                std::mem::take(&mut self.unlisted).into_iter().for_each(|key| (self.set)(index, key, None));
                index.set_doubt(self.list, false);
            }
        }
    }
}

pub async fn feed<K: Watched>(
    api: Api<K>,
    index: &Shared,
    list: Doubt,
    keys: impl Fn(&Index) -> BTreeSet<Key>,
    set: impl Fn(&mut Index, Key, Option<K>),
) {
    let mut feeder = Feeder::new(list, keys, set);
    let mut events = std::pin::pin!(logged(api, watcher::Config::default()));
    while let Some(event) = events.next().await {
        feeder.apply(&mut index.lock(), event);
    }
}
