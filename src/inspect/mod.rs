//! The logic of the commands that look and change nothing. May use any folder but `cli`.

pub mod check;
pub mod explain;
mod reported;
pub mod rules;

use std::net::Ipv4Addr;

use reported::Reported;
use serde::de::DeserializeOwned;

use crate::{
    cluster::slim,
    fleet::{Fault, Link},
    model::{Key, Pod},
};

/// The path of a collection, such as `("/api/v1", "pods")`, in one namespace or in all.
fn path((root, plural): (&str, &str), namespace: Option<&str>) -> String {
    namespace.map_or(format!("{root}/{plural}"), |namespace| format!("{root}/namespaces/{namespace}/{plural}"))
}

const PODS: (&str, &str) = ("/api/v1", "pods");
const DEPLOYMENTS: (&str, &str) = ("/apis/apps/v1", "deployments");
const APPLICATIONS: (&str, &str) = ("/apis/batch.sdewan.akraino.org/v1alpha1", "sdewanapplications");
const ROUTES: (&str, &str) = (APPLICATIONS.0, "sdewanroutes");

/// How much of a collection the user may list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Sight {
    #[default]
    Everywhere,
    Home,
    Nowhere,
}

/// In every namespace, or else in `home`, as a tenant may.
async fn each_in_sight<T: DeserializeOwned>(
    link: Link<'_>,
    collection: (&str, &str),
    home: &str,
    mut take: impl FnMut(T) -> Result<(), Fault>,
) -> Result<Sight, Fault> {
    for (namespace, sight) in [(None, Sight::Everywhere), (Some(home), Sight::Home)] {
        if link.each_if_allowed(&path(collection, namespace), &mut take).await? {
            return Ok(sight);
        }
    }
    Ok(Sight::Nowhere)
}

/// The addresses that are the pod's own just now, on any network.
fn addresses_of(pod: &Pod) -> impl Iterator<Item = Ipv4Addr> {
    pod.addresses().filter(|_| !pod.finished && !pod.host_network)
}

fn projected(object: slim::Pod) -> (Key, Pod) {
    (slim::key(&object), object.project(true))
}
