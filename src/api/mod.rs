//! Our resources, and the names that users' manifests rely on. Uses `model`.

pub mod node;
mod parse;
mod route;
mod spec;
mod status;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use route::{DEVICE, RouteOnReplica, RouteSpec, RouteStatus, SdewanRoute};
pub use spec::{LABEL_KEY, LabelSelector, NETWORK, SdewanApplication, Spec};
pub use status::{
    Condition, ExcludedPod, Flags, LISTED_PODS, LISTED_RULES, Member, MemberLink, Note, OtherRecord, ReplicaState,
    ReplicaStatus, State, Status, StatusPolicy, TableRoutes,
};

pub use crate::text::object_name;

pub const PURPOSE_LABEL: &str = "sdewanPurpose";
/// The labels on a CNF's pod that name its Secrets.
pub const ACCOUNT_SECRET_LABEL: &str = "cnf-account-secret";
pub const CERT_SECRET_LABEL: &str = "cnf-cert-secret";
pub const FINALIZER: &str = "sdewan.akraino.org/steering";
pub const UPSTREAM_FINALIZER: &str = "rule.finalizers.sdewan.akraino.org";
/// On a pod or a namespace: `true` makes pods wait even if nothing selects them, and `false` opts them out.
pub const WAIT_LABEL: &str = "sdewan.akraino.org/wait";
/// The name of the init container that the webhook adds. It gets a number if the pod has taken the name.
pub const WAIT_CONTAINER: &str = "sdewan-wait";
/// On the controller's own pods, with the value `PROGRAM`.
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
/// Both the readiness gate and the annotation.
pub const STEERED: &str = "sdewan.akraino.org/steered";
/// The readiness gate of a CNF's pod.
pub const FILLED: &str = "sdewan.akraino.org/filled";
/// Follows the addresses in the annotation of a pod that was let go with no rule.
pub const RELEASED: &str = "released";
/// Follows the addresses in the annotation of an attached pod, whose `wait` then also looks for the link.
pub const LINKED: &str = "linked";
/// How this program signs its writes, its Events and its Lease.
pub const PROGRAM: &str = "sdewan-sync";

fn crds() -> Vec<CustomResourceDefinition> {
    vec![SdewanApplication::crd(), SdewanRoute::crd(), node::SdewanNode::crd()]
}

/// Helm refuses to install over an object that does not name the release. These name the one that the manual installs,
/// so that a CRD can be applied by hand first. They would take a CRD away from any other release, so they are optional.
fn adoptable_by_helm(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let annotations = [
        ("helm.sh/resource-policy", "keep"),
        ("meta.helm.sh/release-name", PROGRAM),
        ("meta.helm.sh/release-namespace", "sdewan-system"),
    ];
    crd.metadata.annotations = Some(annotations.map(|(key, value)| (key.into(), value.into())).into());
    crd.metadata.labels = Some([("app.kubernetes.io/managed-by".into(), "Helm".into())].into());
    crd
}

/// One YAML document for each CRD.
pub fn crd_yaml(for_helm: bool) -> Result<String, serde_saphyr::SerializeError> {
    let crds = Vec::from_iter(crds().into_iter().map(|crd| if for_helm { adoptable_by_helm(crd) } else { crd }));
    Ok(crds.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?.join("---\n"))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_committed_crds_are_up_to_date() {
        let read = |path: &str| std::fs::read_to_string(lab::project_root().join(path)).unwrap();
        let files = crds().into_iter().map(|crd| read(&format!("crds/{}.yaml", crd.spec.names.plural)));
        for committed in [crate::text::joined(files, "---\n"), read("deploy/helm/sdewan-sync/files/crd.yaml")] {
            assert!(committed == crd_yaml(false).unwrap(), "run `cargo xtask generate`");
        }
    }

    fn undescribed(schema: &Value, path: &str) -> Vec<String> {
        let fields = schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten();
        fields
            .flat_map(|(name, field)| {
                let path = format!("{path}.{name}");
                undescribed(field, &path).into_iter().chain(field.get("description").is_none().then_some(path))
            })
            .collect()
    }

    #[test]
    fn every_field_is_described() {
        for crd in crds().iter().map(|crd| serde_json::to_value(crd).unwrap()) {
            assert_eq!(undescribed(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""), [""; 0]);
        }
    }
}
