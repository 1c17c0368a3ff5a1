//! Puts back the routes of table 40 whose records are still on the replica, when `--restore-routes` asks for that.

use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use tracing::{info, warn};

use super::{Action, Machine, Outcome};
use crate::{
    model::{Notice, RouteRecord},
    text::printable,
};

const FIRST_DELAY: Duration = Duration::from_secs(2);
const LONGEST_DELAY: Duration = Duration::from_secs(60);

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    Idle,
    /// The records are read before each PUT, since a PUT would make again one that has been deleted.
    MustRead,
    MustPut(RouteRecord),
}

pub struct RouteRepair {
    stage: Stage,
    /// The table's routes at the last pulse, and when they were last found to match the records.
    present: Vec<Ipv4Net>,
    sound: Option<Vec<Ipv4Net>>,
    /// The records that this round has put.
    tried: Vec<(String, Ipv4Net)>,
    lets_a_write_by: bool,
    not_before: Instant,
    delay: Duration,
}

impl RouteRepair {
    pub fn new(now: Instant) -> Self {
        let (stage, present, sound, tried, lets_a_write_by) = Default::default();
        Self { stage, present, sound, tried, lets_a_write_by, not_before: now, delay: FIRST_DELAY }
    }

    pub fn next(&mut self, has_new_pods: bool) -> Option<Action> {
        match &self.stage {
            Stage::Idle => None,
            Stage::MustRead if std::mem::take(&mut self.lets_a_write_by) && has_new_pods => None,
            Stage::MustRead => Some(Action::ReadRouteRecords),
            Stage::MustPut(record) => Some(Action::PutRoute(record.clone())),
        }
    }

    pub fn abandon(&mut self) {
        self.stage = Stage::Idle;
    }

    fn back_off(&mut self, now: Instant) {
        (self.stage, self.not_before) = (Stage::Idle, now + self.delay);
        self.delay = (self.delay * 2).min(LONGEST_DELAY);
    }
}

impl Machine {
    /// Call with table 40's routes at each pulse.
    pub(super) fn check_routes(&mut self, routes: &[Ipv4Net], now: Instant) {
        let repair = &mut self.route_repair;
        if !self.settings.restore_routes || !self.life.ready || repair.stage != Stage::Idle {
            return;
        }
        let tried = std::mem::take(&mut repair.tried);
        if !tried.is_empty() && tried.iter().all(|(_, destination)| routes.contains(destination)) {
            repair.delay = FIRST_DELAY;
        }
        for (record, _) in tried.into_iter().filter(|(_, destination)| routes.contains(destination)) {
            info!(record = %printable(&record), "route restored");
            self.news.notices.push(Notice::RouteRestored { record });
        }
        repair.present = routes.into();
        if repair.sound.as_deref() != Some(routes) && now >= repair.not_before {
            repair.stage = Stage::MustRead;
        }
    }

    pub(super) fn finish_route_step(&mut self, action: Action, outcome: Outcome, now: Instant) {
        let repair = &mut self.route_repair;
        if let Outcome::Failed(problem) = &outcome {
            warn!("cannot restore a route, and will try again: {}", problem.message);
        }
        match (action, outcome) {
            (Action::PutRoute(record), _) => {
                repair.tried.push((record.name, record.destination));
                (repair.stage, repair.lets_a_write_by) = (Stage::MustRead, true);
            }
            (_, Outcome::RouteRecords(records)) => {
                let is_tried = |record: &RouteRecord| repair.tried.iter().any(|(name, _)| *name == record.name);
                match records.into_iter().find(|it| !repair.present.contains(&it.destination) && !is_tried(it)) {
                    Some(record) => repair.stage = Stage::MustPut(record),
                    None if repair.tried.is_empty() => {
                        (repair.stage, repair.sound) = (Stage::Idle, Some(repair.present.clone()));
                    }
                    None => {
                        repair.sound = None;
                        repair.back_off(now);
                        self.pulses.hurry(now);
                    }
                }
            }
            _ => repair.back_off(now),
        }
    }
}
