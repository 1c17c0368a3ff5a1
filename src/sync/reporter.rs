//! A worker's side of its report.

use std::{collections::BTreeSet, net::Ipv4Addr, sync::Arc, time::Duration};

use tracing::{info, warn};

use super::{Context, News, Report};
use crate::{
    api::Reason,
    index::{Goal, Identity, Life, Problem},
    plan::Planner,
};

/// A request that takes longer shows in status, but is still waited for.
pub const PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE_PER_ADDRESS: Duration = Duration::from_millis(10);

pub struct Reporter {
    pub context: Arc<Context>,
    pub identity: Identity,
    pub life: Life,
}

impl Reporter {
    pub fn update(&self, change: impl FnOnce(&mut Report) -> Option<News>) {
        self.context.reports.update(&self.identity, self.life, change);
    }

    pub fn publish(&self, planner: &Planner, goal: &Goal, addresses: &[Ipv4Addr]) {
        if addresses.is_empty() {
            return;
        }
        self.update(|report| {
            let change = |address: &Ipv4Addr| match (goal.wanted.desire(*address).is_some(), planner.steers(*address)) {
                (true, true) => report.steered.insert(*address).then_some(News::Progress),
                (is_wanted, _) => (report.steered.remove(address) && is_wanted).then_some(News::Anything),
            };
            addresses.iter().map(change).max().flatten()
        });
    }

    pub fn publish_all(&self, planner: &Planner, goal: &Goal) {
        let steered: BTreeSet<_> = goal.wanted.addresses().filter(|&address| planner.steers(address)).collect();
        self.update(|report| {
            let before = std::mem::replace(&mut report.steered, steered);
            let lost_any = before.difference(&report.steered).any(|&address| goal.wanted.desire(address).is_some());
            if lost_any { Some(News::Anything) } else { (before != report.steered).then_some(News::Progress) }
        });
    }

    pub fn set_fault(&self, fault: Option<Problem>) {
        let replica = &self.identity.pod;
        self.update(|report| {
            // The same fault can be worded anew on each attempt, and status should not follow that.
            let reason = |fault: &Option<Problem>| fault.as_ref().map(|fault| fault.reason);
            let is_reworded = matches!(reason(&fault), Some(Reason::Unreachable | Reason::BadReply));
            if report.fault == fault || is_reworded && reason(&report.fault) == reason(&fault) {
                return None;
            }
            match &fault {
                Some(fault) => warn!(%replica, reason = %fault.reason, "replica is failing: {}", fault.message),
                None => info!(%replica, "replica has recovered"),
            }
            report.fault = fault;
            Some(News::Anything)
        });
    }

    /// Waits for a request to end however long it takes, and meanwhile says that the replica is slow.
    pub async fn patiently<T>(&self, request: impl Future<Output = T>, addresses: usize) -> T {
        let mut request = std::pin::pin!(request);
        if let Ok(outcome) =
            tokio::time::timeout(PATIENCE + PATIENCE_PER_ADDRESS * addresses as u32, &mut request).await
        {
            return outcome;
        }
        let message = "it does not answer; check the pod, and any NetworkPolicy between it and the controller";
        self.set_fault(Some(Problem::new(Reason::Unreachable, message)));
        request.await
    }

    /// Unlike a write, a read can be dropped when the process stops.
    pub async fn reading<T>(&self, request: impl Future<Output = Result<T, Problem>>) -> Result<T, Problem> {
        tokio::select! {
            outcome = self.patiently(request, 0) => outcome,
            () = self.context.leadership.clone().stopping() => Err(Problem::new(Reason::Unreachable, "stopping")),
        }
    }
}
