//! Every word that a condition, a note or an Event gives as its reason.

use super::Note;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, strum::Display, strum::EnumIter)]
pub enum Reason {
    // Of an application.
    InSync,
    Syncing,
    Deleting,
    InvalidSpec,
    CrossNamespaceRefused,
    SecondaryNetworksOff,
    FinalizerRefused,
    NoPurpose,
    NoCnf,
    AmbiguousCnf,
    NoReadyReplica,
    // Of a failing replica.
    Unreachable,
    BadCertificate,
    LoginRefused,
    SecretUnavailable,
    BadReply,
    WritesHaveNoEffect,
    ListBlocked,
    // Notes on a replica.
    NoRoute,
    RestartNeeded,
    UnknownRules,
    ListsOnly,
    AnotherController,
    RecordNotAdopted,
    // Of a pod.
    HostNetwork,
    Finished,
    NoAddress,
    CnfPod,
    NotOnNetwork,
    BadAnnotation,
    OutsideSecondaryCidrs,
    NotSelected,
    Waiting,
    Steered,
    Released,
}

impl Reason {
    pub fn note(self, message: impl Into<String>) -> Note {
        Note { reason: self.to_string(), message: message.into() }
    }

    pub fn is(self, word: &str) -> bool {
        self.to_string() == word
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn every_reason_has_an_entry_in_the_manual() {
        let manual = include_str!("../../docs/troubleshooting.md");
        assert_eq!(
            Reason::iter().filter(|reason| !manual.contains(&format!("| `{reason}` |"))).collect::<Vec<_>>(),
            []
        );
    }
}
