//! Writes the agent's results to the status of its `SdewanNode`.

use std::time::Duration;

use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{
    sync::watch::Receiver,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    api::{
        PROGRAM,
        node::{NodeStatus, SdewanNode},
    },
    text::root_cause,
};

/// A new link's first probe comes back within this, and so saves a write.
const GATHER: Duration = Duration::from_millis(5);
const LONGEST_WRITE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// Writes the newest status each time that one is sent. `None` means that there is no resource to write to.
pub async fn write(api: Api<SdewanNode>, node: String, mut statuses: Receiver<Option<NodeStatus>>) {
    let parameters = PatchParams { field_manager: Some(format!("{PROGRAM}-agent")), ..PatchParams::default() };
    let mut pause = FIRST_PAUSE;
    while statuses.changed().await.is_ok() {
        sleep(GATHER).await;
        let Some(status) = statuses.borrow_and_update().clone() else { continue };
        let patch = Patch::Merge(json!({"status": status}));
        let cause = match timeout(LONGEST_WRITE, api.patch_status(&node, &parameters, &patch)).await {
            Ok(Ok(_)) => None,
            // The resource has been deleted. If it is made again, the watch brings another write.
            Ok(Err(kube::Error::Api(refusal))) if refusal.code == 404 => None,
            Ok(Err(error)) => Some(root_cause(&error)),
            Err(_) => Some("the API server does not answer".into()),
        };
        let Some(cause) = cause else {
            pause = FIRST_PAUSE;
            continue;
        };
        if pause == FIRST_PAUSE {
            warn!("cannot write the node's status, and will keep trying: {cause}");
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
        statuses.mark_changed();
    }
}
