//! What the cluster tells the index.

use super::{Application, Deployment, Holding, Key, Labels, Pod, RouteResource};

/// `None` stands for an object that is gone.
#[derive(Clone, Debug)]
pub enum Event {
    Pod(Key, Option<Pod>),
    Application(Key, Option<Box<Application>>),
    Route(Key, Option<Box<RouteResource>>),
    Deployment(Key, Option<Deployment>),
    Namespace(Key, Option<Labels>),
    Node(Key, Option<Labels>),
    Watch(Kind, WatchState),
    /// The CRD of applications or of routes.
    Crd(Kind, CrdState),
    Holding(Holding),
    /// Whether changes to the kind are held back until its CRD can be read.
    CrdUnreadable(Kind, bool),
    /// Whether the process has just woken from a freeze, so that the watches have yet to say how far behind they are.
    JustWoke(bool),
    /// Why the view of the cluster has been out of date for long, if it has.
    Blind(Option<String>),
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Applications,
    Deployments,
    Namespaces,
    Nodes,
    Pods,
    Routes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatchState {
    /// Every object follows. One that is left out by `Listed` has been deleted.
    Listing,
    Listed,
    Behind,
    CaughtUp,
    /// The kind is no longer needed.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CrdState {
    #[default]
    Fits,
    /// It lacks some field of the one that is compiled in, as upstream's does.
    Unfit,
    Deleting,
    Missing,
}

/// Why no rule is being removed: what is in view may not be all there is. The names are a metric's labels.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum PauseReason {
    CrdMissing,
    CrdDeleting,
    CrdReplaced,
    CrdUnreadable,
    ListingApplications,
    ListingDeployments,
    ListingNamespaces,
    ListingNodes,
    ListingPods,
    JustWoke,
}

impl Kind {
    /// Nothing, for routes: rules do not depend on them, and they have a `RouteSight` of their own.
    pub fn pause_reason(self) -> Option<PauseReason> {
        match self {
            Self::Applications => Some(PauseReason::ListingApplications),
            Self::Deployments => Some(PauseReason::ListingDeployments),
            Self::Namespaces => Some(PauseReason::ListingNamespaces),
            Self::Nodes => Some(PauseReason::ListingNodes),
            Self::Pods => Some(PauseReason::ListingPods),
            Self::Routes => None,
        }
    }
}

impl CrdState {
    pub fn pause_reason(self) -> Option<PauseReason> {
        match self {
            Self::Fits => None,
            Self::Unfit => Some(PauseReason::CrdReplaced),
            Self::Deleting => Some(PauseReason::CrdDeleting),
            Self::Missing => Some(PauseReason::CrdMissing),
        }
    }
}
