//! The agent, which links the attached pods of one node to their replicas, from inside their network namespaces.
//!
//! The controller decides, and the agent carries out. `watch` follows the node's `SdewanNode`, and this file gives each
//! pod in it a `worker`. A worker calls `reconcile`, which asks `plan` for changes and has `kernel` make them, and it
//! sends the `probes`. `status` writes what the workers report. Nothing is stored but what the kernel holds, so links
//! outlive the agent.

mod kernel;
mod plan;
mod probes;
mod reconcile;
mod status;
mod watch;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::Api;
use reconcile::Role;
use tokio::sync::{mpsc, watch as channel};
use tracing::{Instrument, info_span, warn};
use worker::{Report, Worker};

use crate::api::node::{NodeSpec, NodeStatus, SdewanNode};

pub struct Agent {
    /// In the controller's namespace.
    pub api: Api<SdewanNode>,
    pub node: String,
    /// The uid of the agent's own pod.
    pub uid: String,
    /// Is told whether the watch is current.
    pub is_ready: channel::Sender<bool>,
}

impl Agent {
    /// Runs until it is dropped, which changes no link.
    pub async fn run(self) {
        let mut leftovers = find_leftovers().await;
        let (resource, mut resources) = channel::channel(None);
        let (statuses, to_write) = channel::channel(None);
        let (reports, mut reported) = mpsc::unbounded_channel();
        let watch =
            watch::Watch { api: self.api.clone(), node: self.node.clone(), resource, is_current: self.is_ready };
        tokio::spawn(watch.run());
        tokio::spawn(status::write(self.api, self.node, to_write));

        let mut workers = Workers { by_uid: BTreeMap::new(), reports };
        let mut current: Option<SdewanNode> = None;
        loop {
            let mut is_news_from_server = false;
            tokio::select! {
                Ok(()) = resources.changed() => {
                    current = resources.borrow_and_update().clone();
                    workers.assign(current.as_ref().map(|it| &it.spec), std::mem::take(&mut leftovers));
                    is_news_from_server = true;
                }
                Some((uid, report)) = reported.recv() => workers.take_report(&uid, report),
            }
            let status =
                current.as_ref().map(|it| workers.status(&self.uid, it.metadata.generation.unwrap_or_default()));
            // The resource may have been made again, or etcd restored.
            let is_lost = is_news_from_server && current.as_ref().is_some_and(|it| it.status != status);
            if is_lost || *statuses.borrow() != status {
                statuses.send_replace(status);
            }
        }
    }
}

/// Whether the caller's own network namespace is known to send nothing into a link. It needs no privilege.
pub fn is_own_pod_unlinked() -> bool {
    kernel::own_rules().is_ok_and(|rules| !rules.iter().any(plan::pod::is_steering))
}

/// The pods in which an earlier agent made a link. Some may have been let go while no agent ran.
async fn find_leftovers() -> BTreeSet<String> {
    let Ok(found) = tokio::task::spawn_blocking(kernel::linked_pods).await else { return BTreeSet::new() };
    found.inspect_err(|fault| warn!("{}", fault.detail)).unwrap_or_default()
}

struct Workers {
    by_uid: BTreeMap<String, Handle>,
    reports: mpsc::UnboundedSender<(String, Report)>,
}

/// Dropping it ends the worker.
struct Handle {
    role: channel::Sender<Arc<Role>>,
    report: Option<Report>,
}

impl Workers {
    fn assign(&mut self, spec: Option<&NodeSpec>, leftovers: BTreeSet<String>) {
        let known = self.by_uid.keys().cloned().chain(leftovers);
        let mut roles: BTreeMap<_, _> = known.map(|uid| (uid, Role::Released)).collect();
        if let Some(NodeSpec { port, excluded, pods, replicas }) = spec {
            for pod in pods {
                roles.insert(
                    pod.uid.clone(),
                    Role::Attached { pod: pod.clone(), port: *port, excluded: excluded.clone() },
                );
            }
            // A namespace has one device, so a replica cannot be attached as well. Other pods depend on it as a replica.
            for replica in replicas {
                roles.insert(replica.uid.clone(), Role::Replica { replica: replica.clone(), port: *port });
            }
        }
        for (uid, role) in roles {
            match self.by_uid.get(&uid) {
                Some(handle) if **handle.role.borrow() == role => {}
                Some(handle) => {
                    handle.role.send_replace(Arc::new(role));
                }
                None => self.start(uid, role),
            }
        }
    }

    fn start(&mut self, uid: String, role: Role) {
        let pod = match &role {
            Role::Attached { pod, .. } => format!("{}/{}", pod.namespace, pod.name),
            Role::Replica { replica, .. } => format!("{}/{}", replica.namespace, replica.name),
            Role::Released => uid.clone(),
        };
        let (role, roles) = channel::channel(Arc::new(role));
        tokio::spawn(Worker::run(uid.clone(), roles, self.reports.clone()).instrument(info_span!("link", pod)));
        self.by_uid.insert(uid, Handle { role, report: None });
    }

    fn take_report(&mut self, uid: &str, report: Report) {
        let Some(handle) = self.by_uid.get_mut(uid) else { return };
        if matches!(&report, Report::Released(role) if Arc::ptr_eq(role, &handle.role.borrow())) {
            self.by_uid.remove(uid);
        } else {
            handle.report = Some(report);
        }
    }

    fn status(&self, agent_uid: &str, observed_generation: i64) -> NodeStatus {
        let mut status = NodeStatus { agent_uid: agent_uid.into(), observed_generation, ..NodeStatus::default() };
        for (uid, handle) in &self.by_uid {
            match (&**handle.role.borrow(), &handle.report) {
                (Role::Released, _) => status.releasing.push(uid.clone()),
                (Role::Attached { .. }, Some(Report::Pod(result))) => status.pods.push(result.clone()),
                (Role::Replica { .. }, Some(Report::Replica(result))) => status.replicas.push(result.clone()),
                _ => {}
            }
        }
        status
    }
}
