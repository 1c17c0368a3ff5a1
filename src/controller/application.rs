//! Brings one application's finalizer and status up to date.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::{Api, api::Patch};
use serde_json::json;
use tracing::{info, warn};

use super::{Controller, finalizer, gate, queue::Outcome, set_waiting, status::Summary};
use crate::{
    api::{self, State, Status},
    cluster::{Term, client, slim},
    index::{Application, Doubt, Index, Key, Reported},
    sync::Board,
};

/// Bounds the status writes of an application whose pods never stop changing.
const WRITE_PAUSE: Duration = Duration::from_millis(400);
const POLL: Duration = Duration::from_millis(200);
const ERROR_PAUSE: Duration = Duration::from_secs(2);
/// At the start of a term, the stored status stands this long while replicas are first read.
const FIRST_CONTACT: Duration = Duration::from_secs(5);

enum Step {
    Nothing,
    Finalizers(Vec<String>),
    Status(Box<Status>),
}

impl Controller {
    pub(super) async fn reconcile_application(&self, key: Key) -> Outcome {
        let Some((application, step, must_poll)) = self.decide(&key, None) else { return Outcome::DONE };
        let outcome = match step {
            Step::Nothing => Ok(Duration::ZERO),
            Step::Status(status) => self.write_status(&key, &application, &status).await.map(|()| WRITE_PAUSE),
            Step::Finalizers(finalizers) => {
                self.write_finalizers(&key, &application, &finalizers).await.map(|()| Duration::ZERO)
            }
        };
        match outcome {
            Ok(pause) if must_poll => Outcome::Retry(pause.max(POLL)),
            Ok(pause) => Outcome::Pause(pause),
            // The watch is about to bring a newer version.
            Err(error) if client::status_code(&error) == Some(409) => Outcome::Retry(WRITE_PAUSE),
            Err(error) if client::status_code(&error) == Some(404) => Outcome::Retry(ERROR_PAUSE),
            Err(error) => {
                if self.events.is_news(&key, "write failed") {
                    warn!(application = %key, "cannot write, and will keep trying: {}", client::describe(&error));
                }
                Outcome::Retry(ERROR_PAUSE)
            }
        }
    }

    /// Also says whether the application waits for something that will not wake it.
    fn decide(&self, key: &Key, refusal: Option<&str>) -> Option<(Application, Step, bool)> {
        let (mut index, board) = (self.index.lock(), self.reports.board());
        index.forget_former_cnfs(key, |index, cnf, epoch| {
            board.replicas(index, cnf).iter().all(|it| it.has_settled(epoch))
        });
        set_waiting(&self.waiting_applications, key, false);
        // Under another CRD, any write would erase the fields that it hides.
        let term = self.leadership.term().filter(|_| !index.doubts(Doubt::CrdReplaced))?;
        let Some(tracked) = index.applications().get(key) else {
            self.events.forget(key);
            return None;
        };
        let application = &tracked.application;
        let summary = Summary::new(&index, &board, key, tracked, refusal);
        let awaits_gates = tracked.placement.is_leaving() && has_pods_to_release(&index, &board, key);
        let rest = finalizer::without(&application.finalizers, &[api::FINALIZER, api::UPSTREAM_FINALIZER]);
        let (step, must_poll) = if !application.deleting && !application.has_finalizer() && refusal.is_none() {
            (Step::Finalizers([application.finalizers.clone(), vec![api::FINALIZER.into()]].concat()), false)
        } else if summary.is_cleared() && !awaits_gates && refusal.is_none() && rest != application.finalizers {
            (Step::Finalizers(rest), false)
        } else if is_too_early(term, &summary) {
            (Step::Nothing, true)
        } else {
            let status = summary.status(&Timestamp::now().strftime("%FT%TZ").to_string());
            set_waiting(&self.waiting_applications, key, status.state != State::InSync || summary.has_unsteered());
            let is_stored = Reported::of(&status).digest == application.reported.digest;
            (if is_stored { Step::Nothing } else { Step::Status(Box::new(status)) }, awaits_gates)
        };
        Some((application.clone(), step, must_poll || !tracked.former.is_empty()))
    }

    async fn write_finalizers(&self, key: &Key, application: &Application, finalizers: &[String]) -> kube::Result<()> {
        let outcome = finalizer::set(&self.client, key, &application.resource_version, finalizers).await;
        match &outcome {
            Ok(()) if application.deleting => info!(application = %key, "its rules are gone; finalizer removed"),
            Ok(()) => {}
            Err(error) if matches!(client::status_code(error), None | Some(404 | 409)) => {}
            Err(error) => {
                if let Some((application, Step::Status(status), _)) = self.decide(key, Some(&client::describe(error))) {
                    self.write_status(key, &application, &status).await?;
                }
            }
        }
        outcome
    }

    async fn write_status(&self, key: &Key, application: &Application, status: &Status) -> kube::Result<()> {
        // A PUT without the metadata would strip its labels of their owners, and a merge would keep stale fields.
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": application.resource_version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
        let api = Api::<slim::Application>::namespaced(self.client.clone(), key.namespace());
        api.patch_status(key.name(), &client::signed(), &patch).await?;
        self.events.announce(key, application, status).await;
        Ok(())
    }
}

fn is_too_early(term: Term, summary: &Summary) -> bool {
    term.began.elapsed() < FIRST_CONTACT && summary.has_unread_replica()
}

/// Once the application is gone, a restarted controller could not tell that these pods were its.
fn has_pods_to_release(index: &Index, board: &Board, key: &Key) -> bool {
    let selected = index.applications().get(key).into_iter().flat_map(|tracked| tracked.selected.keys());
    selected.into_iter().any(|pod| gate::decide(index, board, pod).is_some_and(|verdict| verdict.is_unsent_release()))
}
