//! Which changes to a pod concern the links, although they change no membership.

use super::Index;
use crate::model::Pod;

impl Index {
    pub(super) fn track_links(&mut self, before: Option<&Pod>, after: Option<&Pod>) {
        let [was, is] = [before, after].map(|pod| pod?.for_links());
        let gates = before.and_then(|pod| pod.gate.as_ref()).zip(after.and_then(|pod| pod.gate.as_ref()));
        self.change.links |= was.into_iter().chain(is).any(|pod| pod.is_ready_agent)
            || before.is_some() && after.is_some() && was != is
            || gates.is_some_and(|(before, after)| !before.is_of_same_pod(after));
    }
}
