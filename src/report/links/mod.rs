//! Decides each attached pod's links, and judges them by the agents' answers. The agents only carry them out.
//!
//! `traffic` says what enters a link and `replicas` where it may lead. `wanted` makes each node's object of those, and
//! `verdict` reads the answers. An `Outlook` holds all of that, and is worked out afresh after any change, at a pace that follows its cost.

mod outlook;
mod replicas;
mod traffic;
mod verdict;
mod wanted;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
    time::Instant,
};

use ipnet::Ipv4Net;
pub use outlook::LinkNews;
pub use verdict::Verdict;

use self::{
    outlook::Outlook,
    verdict::Agent,
    wanted::{Wanted, WantedPod},
};
use super::facts::Facts;
use crate::{
    api::node::{DEFAULT_LINK_PORT, NodeSpec, NodeStatus, SdewanNode},
    cluster::LinkEvent,
    model::{Change, DesiredState, Key, Problem, Ranges, Reason, Tracked},
};

/// Link-local, multicast and broadcast addresses, which no router forwards.
const NEVER_FORWARDED: [Ipv4Net; 3] = [
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4),
    Ipv4Net::new_assert(Ipv4Addr::BROADCAST, 32),
];
/// After each refresh, the rest of the controller gets this many times as long as that took.
const REST_FOR_WORK: u32 = 4;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Attached pods")]
#[group(id = "links")]
pub struct LinkOptions {
    /// The pods', Services' and nodes' ranges, which never enter a link. Giving them says that the agent is installed
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub cluster_cidrs: Vec<Ipv4Net>,

    /// The links' UDP port
    #[arg(long, value_name = "PORT", default_value_t = DEFAULT_LINK_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    pub link_port: u16,
}

/// The default has no agent.
#[derive(Default)]
pub struct Links {
    /// The options, and the namespace of the agents and their objects.
    setup: Option<(LinkOptions, String)>,
    /// A node's spec with no work in it. Nothing, until the API server's addresses are known.
    blank: Option<NodeSpec>,
    stored: BTreeMap<String, SdewanNode>,
    /// While the objects are being listed, those that the list has not shown yet.
    unlisted: BTreeSet<String>,
    is_current: bool,
    /// Nothing, until it has been worked out in this term.
    outlook: Option<Outlook>,
    is_stale: bool,
    rest_until: Option<Instant>,
}

#[derive(Debug, PartialEq)]
pub enum NodeWrite {
    Apply(NodeSpec),
    Delete,
}

impl Links {
    pub fn new(options: LinkOptions, namespace: &str) -> Self {
        Self { setup: (!options.cluster_cidrs.is_empty()).then(|| (options, namespace.into())), ..Self::default() }
    }

    /// Of the agents and their objects. Nothing, if there is no agent.
    pub fn namespace(&self) -> Option<&str> {
        self.setup.as_ref().map(|(_, namespace)| namespace.as_str())
    }

    pub fn note_event(&mut self, event: LinkEvent) {
        self.is_stale = true;
        match event {
            LinkEvent::Node(name, node) => {
                self.unlisted.remove(&name);
                self.stored.remove(&name);
                self.stored.extend(node.map(|node| (name, *node)));
            }
            LinkEvent::ListingNodes => {
                self.unlisted = self.stored.keys().cloned().collect();
                self.is_current = false;
            }
            LinkEvent::NodesCurrent(is_current) => {
                self.is_current = is_current;
                self.stored.retain(|name, _| !is_current || !self.unlisted.contains(name));
            }
            LinkEvent::ApiServer(addresses) => {
                let Some((options, _)) = &self.setup else { return };
                let ranges = options.cluster_cidrs.iter().copied().chain(NEVER_FORWARDED);
                let excluded = Ranges::from_iter(ranges.chain(addresses.into_iter().map(Ipv4Net::from))).to_vec();
                self.blank = Some(NodeSpec { port: options.link_port, excluded, ..NodeSpec::default() });
            }
        }
    }

    pub fn note_change(&mut self, change: &Change, state: &DesiredState) {
        let is_attached = |key| state.applications.get(key).is_some_and(Tracked::is_attached);
        let may_concern_any = change.links || change.replicas || change.pause || !change.cnfs.is_empty();
        self.is_stale |=
            self.setup.is_some() && (may_concern_any && self.has_work() || change.applications.iter().any(is_attached));
        // A replica's gate decides whether it takes traffic.
        self.is_stale |= self.has_work() && change.gated_pods.iter().any(|pod| self.end_of(pod).is_some());
    }

    /// Call when a replica's report has changed.
    pub fn note_news(&mut self) {
        self.is_stale |= self.has_work();
    }

    fn has_work(&self) -> bool {
        !self.stored.is_empty() || self.outlook.as_ref().is_some_and(|outlook| !outlook.wanted.pods.is_empty())
    }

    /// Call while this process does not lead. What it asked for before may be long out of date when it next does.
    pub fn stand_by(&mut self) {
        self.outlook = None;
        self.is_stale = true;
    }

    /// When to call `refresh`, if that is needed.
    pub fn due_at(&self) -> Option<Instant> {
        (self.is_stale && self.is_current && self.blank.is_some()).then(|| self.rest_until.unwrap_or_else(Instant::now))
    }

    /// Works everything out. `adopt` takes the result, since the facts borrow this.
    pub fn look(&self, facts: &Facts) -> Outlook {
        let Some(((_, namespace), blank)) = self.setup.as_ref().zip(self.blank.as_ref()) else {
            return Outlook::default();
        };
        let stored = self.stored.iter().map(|(name, node)| (name.as_str(), &node.spec));
        // What was last wanted is newer than what the watch has shown.
        let last_wanted = self.outlook.iter().flat_map(|it| &it.wanted.nodes).map(|(name, spec)| (name.as_str(), spec));
        let wanted = Wanted::new(facts, blank, stored.filter(|_| self.outlook.is_none()).chain(last_wanted));
        let mut agents = HashMap::new();
        for (_, pod) in facts.state.pods.range(Key::range(Some(namespace))) {
            let Some(node) = pod.node.as_ref().filter(|_| pod.for_links().is_some_and(|it| it.is_ready_agent)) else {
                continue;
            };
            let status = self.stored.get(node.name()).and_then(|node| node.status.as_ref());
            let agent = agents.entry(node.name()).or_insert(Agent::Silent);
            if let Some(status) = status.filter(|status| pod.uid().as_ref() == Some(&status.agent_uid)) {
                *agent = Agent::Answered(status, status.pods.iter().map(|pod| (pod.uid.as_str(), pod)).collect());
            }
        }
        let live_agents = agents.keys().map(|&node| node.into()).collect();
        let mut outlook = Outlook { wanted, live_agents, unlinked: blank.excluded.clone(), ..Outlook::default() };
        outlook.judge(facts.state, &agents, blank.port);
        outlook
    }

    pub fn adopt(&mut self, outlook: Outlook, state: &DesiredState, began: Instant) -> LinkNews {
        let before = self.outlook.take().unwrap_or_default();
        let mut news = outlook.news_since(&before, state);
        self.outlook = Some(outlook);
        let nodes =
            BTreeSet::from_iter(self.stored.keys().chain(self.outlook.iter().flat_map(|it| it.wanted.nodes.keys())));
        news.nodes = nodes.into_iter().filter(|node| self.next_write(node).is_some()).cloned().collect();
        self.is_stale = false;
        self.rest_until = Some(Instant::now() + began.elapsed() * REST_FOR_WORK);
        news
    }

    /// An object is emptied first, and deleted once its agent has let go of everything or is dead.
    pub fn next_write(&self, node: &str) -> Option<NodeWrite> {
        let (outlook, blank) = self.outlook.as_ref().zip(self.blank.as_ref())?;
        let (wanted, stored) = (outlook.wanted.nodes.get(node), self.stored.get(node));
        let spec = wanted.or(stored.and(Some(blank)))?;
        match stored.filter(|stored| stored.spec == *spec) {
            None => Some(NodeWrite::Apply(spec.clone())),
            Some(_) if wanted.is_some() => None,
            Some(stored) => {
                let is_done = |status: &&NodeStatus| {
                    Some(status.observed_generation) == stored.metadata.generation && status.releasing.is_empty()
                };
                (!outlook.live_agents.contains(node) || stored.status.as_ref().filter(is_done).is_some())
                    .then_some(NodeWrite::Delete)
            }
        }
    }

    /// The ranges that never enter a link.
    pub fn unlinked(&self) -> &[Ipv4Net] {
        self.outlook.as_ref().map_or(&[], |outlook| &outlook.unlinked)
    }

    /// Whether nothing can be said of any link yet.
    pub fn is_starting(&self) -> bool {
        self.setup.is_some() && self.outlook.is_none()
    }

    /// What to say if there is no agent at all.
    pub fn absence(&self) -> Option<Problem> {
        let message = "No agent is installed, so nothing links the pods to the CNF. Set the chart values agent.enabled \
                       and agent.clusterCidrs.";
        self.setup.is_none().then(|| Problem::new(Reason::AgentOff, message))
    }

    /// Of the links that carry this application's traffic from this pod, the worst.
    pub fn verdict(&self, application: &Key, tracked: &Tracked, pod: &Key, addresses: &[Ipv4Addr]) -> Verdict {
        if let Some(no_agent) = self.absence() {
            return Verdict::Unguarded(no_agent);
        }
        if let Some(problem) = tracked.placement.problem.as_ref().filter(|_| tracked.placement.traffic().is_none()) {
            return Verdict::Unguarded(problem.clone());
        }
        let Some(outlook) = self.outlook.as_ref().filter(|_| self.is_current) else {
            let message = "The controller cannot see what the agents report. If that lasts, its log names the cause, and \
                           `sdewan-sync check` a permission that it lacks.";
            return Verdict::Broken(Problem::new(Reason::ControllerBlind, message));
        };
        let is_current = |wanted: &&WantedPod| {
            addresses == [wanted.address] && wanted.plan.applications.get(application) == tracked.placement.traffic()
        };
        let Some((wanted, verdicts)) = outlook.wanted.pods.get(pod).filter(is_current).zip(outlook.verdicts.get(pod))
        else {
            return Verdict::Pending;
        };
        let carrying = wanted.plan.links.iter().zip(verdicts).filter(|(link, _)| link.carries.contains(application));
        let badness = |verdict: &&Verdict| match verdict {
            Verdict::Works(_) => 0,
            Verdict::Pending => 1,
            Verdict::Broken(_) => 2,
            Verdict::Unguarded(_) => 3,
        };
        carrying.map(|(_, verdict)| verdict).max_by_key(badness).cloned().unwrap_or(Verdict::Pending)
    }

    /// The applications that send some of this one's traffic to their own CNF.
    pub fn winners_over<'a>(
        &'a self,
        application: &'a Key,
        tracked: &'a Tracked,
    ) -> impl Iterator<Item = &'a (Key, Key)> {
        let pods =
            self.outlook.iter().flat_map(move |it| tracked.members().filter_map(|(pod, _)| it.wanted.pods.get(pod)));
        pods.flat_map(|pod| &pod.plan.conflicts).filter(move |(loser, _)| loser == application)
    }

    /// Why the replica's end of the links is not set up. The outer nothing stands for a replica that needs none.
    pub fn end_of(&self, replica: &Key) -> Option<Option<&Problem>> {
        self.outlook.as_ref()?.ends.get(replica).map(Option::as_ref)
    }

    /// Whether a live agent has yet to take a leaving application's traffic off this pod's links.
    pub fn is_letting_go(&self, application: &Key, pod: &Key, state: &DesiredState) -> bool {
        let Some(outlook) = &self.outlook else { return self.setup.is_some() };
        if let Some(wanted) = outlook.wanted.pods.get(pod) {
            let is_pending = outlook.verdicts.get(pod).is_some_and(|verdicts| verdicts.contains(&Verdict::Pending));
            return is_pending || wanted.plan.applications.contains_key(application);
        }
        let holds_it = || {
            let pod = state.pods.get(pod)?;
            let stored = self
                .stored
                .get(pod.node.as_ref()?.name())
                .filter(|it| outlook.live_agents.contains(it.metadata.name.as_deref().unwrap_or("")))?;
            let answered = stored.status.iter().flat_map(|it| it.pods.iter().map(|pod| &pod.uid).chain(&it.releasing));
            let uid = pod.uid()?;
            Some(stored.spec.pods.iter().map(|pod| &pod.uid).chain(answered).any(|other| *other == uid))
        };
        holds_it().unwrap_or(false)
    }
}
