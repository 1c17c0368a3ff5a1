//! What each CNF should steer, and why. The index keeps this, and lends it to the later stages to read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::{Arc, OnceLock},
};

use litemap::LiteMap;

use super::{
    Application, Contender, CrdState, DeclaredRoutes, Holding, Key, Labels, Lookup, Membership, Paths, PauseReason,
    Pod, Policy, Problem, Replica, RouteSight, Scope, Selection, Selector, Surroundings, Table, TrackedRoute, Traffic,
};

#[derive(Default)]
pub struct DesiredState {
    pub applications: BTreeMap<Key, Tracked>,
    pub routes: BTreeMap<Key, TrackedRoute>,
    pub route_sight: RouteSight,
    pub cnfs: BTreeMap<Key, Cnf>,
    pub pods: BTreeMap<Key, Pod>,
    pub namespaces: BTreeMap<Key, Labels>,
    /// Empty while no application selects by node.
    pub nodes: BTreeMap<Key, Labels>,
    /// From a pod to the applications that might select it.
    pub lookup: Lookup,
    /// Each address of each pod that lists the readiness gate `steered`.
    pub gated_addresses: BTreeSet<(Ipv4Addr, Key)>,
    /// The gated pods whose last application was deleted.
    pub abandoned: BTreeSet<Key>,
    pub pauses: BTreeSet<PauseReason>,
    /// Why the view of the cluster has been out of date for long, if it has.
    pub blindness: Option<String>,
    pub crd: CrdState,
    pub policy: Policy,
    /// Nothing, if only the pods with a label wait.
    pub holding: Option<Holding>,
}

impl DesiredState {
    pub fn surroundings(&self, key: &Key, pod: &Pod) -> Surroundings<'_> {
        Surroundings {
            namespace: self.namespaces.get(&Key::cluster_wide(key.namespace())),
            node: pod.node.as_ref().and_then(|node| self.nodes.get(node)),
        }
    }

    pub fn is_gated(&self, pod: &Key) -> bool {
        self.pods.get(pod).is_some_and(Pod::is_gated)
    }

    pub fn pods_where(&self, holds: impl Fn(&Pod) -> bool) -> impl Iterator<Item = &Key> {
        self.pods.iter().filter(move |(_, pod)| holds(pod)).map(|(key, _)| key)
    }

    pub fn gated_pods_at(&self, address: Ipv4Addr) -> impl Iterator<Item = &Key> {
        let from_here = self.gated_addresses.range((address, Key::range(None).start)..);
        from_here.take_while(move |(other, _)| *other == address).map(|(_, pod)| pod)
    }

    /// The applications that select the pod, in the order of their names, with its membership in each.
    pub fn selecting(&self, pod: &Key) -> Vec<(&Key, &Tracked, &Membership)> {
        let known = self.pods.get_key_value(pod).into_iter();
        let candidates = known.flat_map(|(key, pod)| self.lookup.candidates(key, &pod.labels));
        let tracked = candidates.filter_map(|key| self.applications.get_key_value(key));
        let mut selecting = Vec::from_iter(tracked.filter_map(|(key, it)| Some((key, it, it.selected.get(pod)?))));
        selecting.sort_by_key(|&(key, ..)| key);
        selecting.dedup_by_key(|&mut (key, ..)| key);
        selecting
    }

    pub fn is_selected_only_by(&self, pod: &Key, application: &Key) -> bool {
        let selects = |other: &Key| self.applications.get(other).is_some_and(|it| it.selected.contains_key(pod));
        let mut candidates = self.pods.get(pod).into_iter().flat_map(|it| self.lookup.candidates(pod, &it.labels));
        !candidates.any(|other| other != application && selects(other))
    }

    pub fn applications_on<'a>(&'a self, cnf: &'a Cnf) -> impl Iterator<Item = (&'a Key, &'a Tracked)> {
        cnf.applications.iter().filter_map(|key| self.applications.get_key_value(key))
    }
}

pub struct Tracked {
    pub application: Application,
    pub placement: Placement,
    /// A sorted list, which for a few dozen pods takes less than half the room of a B-tree.
    pub selected: LiteMap<Key, Membership>,
}

impl Tracked {
    /// Whether its pods are to be linked to the CNF, or were until a faulty edit or its deletion.
    pub fn is_attached(&self) -> bool {
        let asked = self.application.spec.as_ref().ok().and_then(|spec| spec.traffic.as_ref().ok());
        asked.into_iter().chain(self.placement.traffic()).any(|traffic| traffic.attach.is_some())
    }

    pub fn members(&self) -> impl Iterator<Item = (&Key, &[Ipv4Addr])> {
        self.selected.iter().filter_map(|(pod, membership)| Some((pod, membership.as_deref().ok()?)))
    }

    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.members().flat_map(|(_, addresses)| addresses).copied()
    }
}

/// An application's CNF, the pods that it may select, and what it asks for them.
#[derive(Debug, Default, PartialEq)]
pub struct Placement {
    /// More than one, if the purpose is ambiguous.
    pub cnfs: Vec<Key>,
    /// Nothing, once it is leaving.
    pub intent: Option<Arc<Intent>>,
    pub confined: bool,
    pub selection: Option<Selection>,
    pub problem: Option<Problem>,
}

impl Placement {
    pub fn cnf(&self) -> Option<&Key> {
        self.cnfs.first().filter(|_| self.cnfs.len() == 1)
    }

    pub fn is_leaving(&self) -> bool {
        self.intent.is_none()
    }

    /// The pods that must wait for the application. They do so even while it is faulty or has no CNF.
    pub fn held_scope(&self) -> Option<&Scope> {
        self.selection.as_ref().filter(|_| !self.is_leaving()).map(|selection| &selection.scope)
    }

    pub fn traffic(&self) -> Option<&Arc<Traffic>> {
        self.intent.as_ref()?.traffic.as_ref()
    }
}

/// What an application asks for each of its members.
#[derive(Debug, PartialEq)]
pub struct Intent {
    pub application: Key,
    pub force: Force,
    /// Nothing, if that is not known.
    pub traffic: Option<Arc<Traffic>>,
    pub is_in_cnf_namespace: bool,
    pub is_confined: bool,
    pub created: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Force {
    Steer,
    /// Its members' rules stay, but it gives no pod a first rule.
    Keep,
    /// Its members may have rules for traffic that is not known, so not even another application may change those.
    Freeze,
}

/// All that is kept of a Deployment that has a purpose.
#[derive(Clone, Debug, PartialEq)]
pub struct Deployment {
    pub purpose: String,
    pub selector: Selector,
}

pub struct Cnf {
    pub deployment: Deployment,
    pub applications: BTreeSet<Key>,
    /// Only pods that can really be at their address.
    pub replicas: Vec<Replica>,
    pub addresses: BTreeMap<Ipv4Addr, Arc<Demand>>,
    pub routes: Arc<DeclaredRoutes>,
    /// A Deployment that has a purpose, but that no resource has named, may be no CNF of ours at all.
    pub was_ever_named: bool,
}

impl Cnf {
    pub fn new(deployment: Deployment) -> Self {
        Self {
            deployment,
            applications: BTreeSet::new(),
            replicas: Vec::new(),
            addresses: BTreeMap::new(),
            routes: Arc::default(),
            was_ever_named: false,
        }
    }

    pub fn desire(&self, address: Ipv4Addr) -> Option<&Desire> {
        self.addresses.get(&address).map(|demand| demand.desire())
    }

    /// Whether some application steers all of the address's traffic by table 40, whatever the others want.
    pub fn has_plain_intent(&self, address: Ipv4Addr) -> bool {
        let is_plain =
            |it: &Arc<Intent>| it.force == Force::Steer && it.traffic.as_deref().is_some_and(Traffic::is_plain);
        self.addresses.get(&address).is_some_and(|demand| demand.intents.iter().any(is_plain))
    }

    pub fn applications_of(&self, address: Ipv4Addr) -> impl Iterator<Item = &Key> {
        self.addresses.get(&address).into_iter().flat_map(|demand| demand.applications())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Desire {
    Steer(Paths),
    /// The same, but only where no rule that the address has would be changed or overridden.
    SteerIfUntouched(Paths),
    /// The rules that the address has must stay, and it gets no other.
    Keep,
}

impl Desire {
    pub fn paths(&self) -> Option<&Paths> {
        match self {
            Self::Steer(paths) | Self::SteerIfUntouched(paths) => Some(paths),
            Self::Keep => None,
        }
    }
}

/// The intents for one address. Addresses with the same applications share one.
#[derive(Debug)]
pub struct Demand {
    /// One for each membership, so an application is here twice while two of its pods have the address.
    pub intents: Vec<Arc<Intent>>,
    /// Worked out when first asked for: a pod that joins many applications at once passes through as many demands.
    sum: OnceLock<Sum>,
}

#[derive(Debug)]
struct Sum {
    desire: Desire,
    /// What the applications steer, where the plain rule stands for that.
    linked: Option<Paths>,
    conflicts: BTreeSet<(Key, Key)>,
    tenant: Option<Key>,
}

fn resolve<'a>(intents: impl Iterator<Item = &'a Arc<Intent>>) -> (Paths, BTreeSet<(Key, Key)>) {
    let contenders = intents.filter_map(|intent| {
        let Intent { application, is_in_cnf_namespace, created, .. } = &**intent;
        let traffic = intent.traffic.as_deref()?;
        Some(Contender { application, traffic, is_in_cnf_namespace: *is_in_cnf_namespace, created: *created })
    });
    Paths::resolve(&contenders.collect::<Vec<_>>())
}

/// Whether the pod's link lets in only what is steered, all by table 40. One plain rule then serves any number of ranges.
fn is_all_linked<'a>(intents: impl Iterator<Item = &'a Arc<Intent>>) -> bool {
    let is_linked = |traffic: &Traffic| traffic.attach.is_some() && traffic.table == Table::WAN;
    intents.map(|intent| intent.traffic.as_deref().is_some_and(is_linked)).min().unwrap_or(false)
}

impl Sum {
    fn of(intents: &[Arc<Intent>]) -> Self {
        let (mut paths, conflicts) = resolve(intents.iter());
        let linked = is_all_linked(intents.iter()).then(|| std::mem::replace(&mut paths, Paths::plain()));
        let confined = intents.iter().filter(|intent| intent.is_confined).map(|it| it.application.namespace()).min();
        let unconfined = || intents.iter().filter(|intent| !intent.is_confined);
        let adds_rules = || paths != if is_all_linked(unconfined()) { Paths::plain() } else { resolve(unconfined()).0 };
        let tenant = confined.filter(|_| adds_rules()).map(Key::cluster_wide);
        let has = |force| intents.iter().any(|intent| intent.force == force);
        let desire = match (has(Force::Steer), has(Force::Freeze)) {
            (true, false) => Desire::Steer(paths),
            (true, true) => Desire::SteerIfUntouched(paths),
            (false, _) => Desire::Keep,
        };
        Self { desire, linked, conflicts, tenant }
    }
}

impl Demand {
    pub fn new(intents: Vec<Arc<Intent>>) -> Self {
        Self { intents, sum: OnceLock::new() }
    }

    pub fn desire(&self) -> &Desire {
        &self.sum().desire
    }

    /// Where the address's traffic is steered. For an attached pod that can be less than its rules would take.
    pub fn steered(&self) -> Option<&Paths> {
        let Sum { desire, linked, .. } = self.sum();
        desire.paths().map(|paths| linked.as_ref().unwrap_or(paths))
    }

    /// Each application that does not get its table somewhere, with the one that does.
    pub fn conflicts(&self) -> &BTreeSet<(Key, Key)> {
        &self.sum().conflicts
    }

    /// The confined namespace that the address's rules count against. None does if they would be the same without it.
    pub fn tenant(&self) -> Option<&Key> {
        self.sum().tenant.as_ref()
    }

    fn sum(&self) -> &Sum {
        self.sum.get_or_init(|| Sum::of(&self.intents))
    }

    pub fn applications(&self) -> impl Iterator<Item = &Key> {
        self.intents.iter().map(|intent| &intent.application)
    }
}
