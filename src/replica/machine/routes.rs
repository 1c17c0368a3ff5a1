//! Passes listings and replies to the planner of routes.

use std::time::Instant;

use ipnet::Ipv4Net;
use tracing::{info, warn};

use super::{Action, Machine, Outcome};
use crate::{model::Notice, plan::RouteStep, text::printable};

impl Machine {
    /// Call with table 40's routes at each quick check.
    pub(super) fn check_routes(&mut self, routes: &[Ipv4Net], now: Instant) {
        if !self.settings.restore_routes || !self.life.ready {
            return;
        }
        for record in self.routes.observe_table(routes, now) {
            info!(record = %printable(&record), "route restored");
            self.news.notices.push(Notice::RouteRestored { record });
        }
    }

    /// A new pod's write goes between one route and the next.
    pub(super) fn route_action(&mut self, has_new_pods: bool) -> Option<Action> {
        match self.routes.next_step()? {
            RouteStep::ReadRecords if std::mem::take(&mut self.has_just_put_route) && has_new_pods => None,
            RouteStep::ReadRecords => Some(Action::ReadRouteRecords),
            RouteStep::Put(record) => Some(Action::PutRoute(record.clone())),
        }
    }

    pub(super) fn finish_route_step(&mut self, action: Action, outcome: Outcome, now: Instant) {
        if let Outcome::Failed(problem) = &outcome {
            warn!("cannot restore a route, and will try again: {}", problem.message);
        }
        match (action, outcome) {
            (Action::PutRoute(record), _) => {
                self.routes.finish_put(&record, now);
                self.has_just_put_route = true;
            }
            (_, Outcome::RouteRecords(records)) => {
                if self.routes.observe_records(records, now) {
                    self.quick_checks.hurry(now);
                }
            }
            _ => self.routes.fail_to_read_records(now),
        }
    }
}
