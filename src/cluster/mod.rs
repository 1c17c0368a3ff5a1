//! Everything that is read from the API server: watches, Secrets and the Lease. Feeds `index`.

mod applications;
pub mod client;
mod feeder;
pub mod kubeconfig;
pub mod lease;
pub mod secrets;
pub mod slim;
mod watch;

pub use crate::model::{Leadership, LeadershipSource, Term};
use kube::{Api, Client};
use tokio::sync::oneshot;
pub use watch::{client_error, events};

use crate::index::{Doubt, Index, Shared};

/// Keeps the index equal to the cluster, for ever. `listed` is sent once everything has been seen: until then an empty
/// index is not an empty cluster, and nothing may be written.
pub async fn follow(client: Client, index: Shared, listed: oneshot::Sender<()>) {
    let reads_networks = !index.lock().policy().secondary_cidrs.is_empty();
    let deployments = feeder::feed(
        Api::<slim::Deployment>::all(client.clone()),
        &index,
        Doubt::ListingDeployments,
        |index| index.cnfs().keys().cloned().collect(),
        |index, key, object| index.set_deployment(key, object.and_then(slim::Deployment::project)),
    );
    let namespaces = feeder::feed(
        Api::<slim::Namespace>::all(client.clone()),
        &index,
        Doubt::ListingNamespaces,
        |index| index.namespaces().keys().cloned().collect(),
        |index, key, object| index.set_namespace(key, object.map(slim::Namespace::project)),
    );
    let pods = async {
        // With the selectors in place first, each pod is matched once, through the inverted index.
        until_listed(&index, &[Doubt::ListingApplications, Doubt::ListingDeployments, Doubt::ListingNamespaces]).await;
        let set = |index: &mut Index, key, pod: Option<slim::Pod>| {
            index.set_pod(key, pod.map(|pod| pod.project(reads_networks)));
        };
        let keys = |index: &Index| index.pods().keys().cloned().collect();
        feeder::feed(Api::all(client.clone()), &index, Doubt::ListingPods, keys, set).await;
    };
    let announce = async {
        until_listed(&index, &Doubt::LISTS).await;
        let _ = listed.send(());
    };
    tokio::join!(applications::follow(&client, &index), deployments, namespaces, pods, announce);
}

async fn until_listed(index: &Shared, lists: &[Doubt]) {
    while lists.iter().any(|&list| index.lock().doubts(list)) {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}
