//! The `SdewanApplication` resource and the names that users' manifests rely on. Uses `model`.

mod parse;
mod spec;
mod status;

use kube::CustomResourceExt;
pub use spec::{LABEL_KEY, LabelSelector, SdewanApplication, Spec};
pub use status::{
    Condition, ExcludedPod, LISTED_PODS, Member, Note, OtherRecord, ReplicaState, ReplicaStatus, State, Status,
    StatusPolicy,
};

pub use crate::text::object_name;

pub const CRD_NAME: &str = "sdewanapplications.batch.sdewan.akraino.org";
pub const PURPOSE_LABEL: &str = "sdewanPurpose";
/// The labels on a CNF's pod that name its Secrets.
pub const ACCOUNT_SECRET_LABEL: &str = "cnf-account-secret";
pub const CERT_SECRET_LABEL: &str = "cnf-cert-secret";
pub const FINALIZER: &str = "sdewan.akraino.org/steering";
pub const UPSTREAM_FINALIZER: &str = "rule.finalizers.sdewan.akraino.org";
/// Both the readiness gate and the annotation.
pub const STEERED: &str = "sdewan.akraino.org/steered";
/// The readiness gate of a CNF's pod.
pub const FILLED: &str = "sdewan.akraino.org/filled";
/// The annotation on an application that uses any of `NEWER_FIELDS`, which still shows when a CRD hides them.
pub const MARK: &str = "sdewan.akraino.org/needs-newer-crd";
/// Follows the addresses in the annotation of a pod that was let go with no rule.
pub const RELEASED: &str = "released";
/// How this program signs its writes, its Events and its Lease.
pub const PROGRAM: &str = "sdewan-sync";
/// The fields of `spec` that upstream's CRD lacks, and so hides.
pub const OWN_FIELDS: [&str; 3] = ["cnfPurpose", "namespaceSelector", "network"];
/// The fields of `spec` that the first release's CRD lacks too.
pub const NEWER_FIELDS: [&str; 4] = ["destinations", "excludedDestinations", "routingTable", "nodeSelector"];

pub fn crd_yaml() -> Result<String, serde_saphyr::SerializeError> {
    serde_saphyr::to_string(&SdewanApplication::crd())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_committed_crd_is_up_to_date() {
        let committed = include_str!("../../crds/sdewanapplications.yaml");
        assert!(committed == crd_yaml().unwrap(), "run `cargo xtask generate`");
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
        let crd = serde_json::to_value(SdewanApplication::crd()).unwrap();
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        assert!(
            OWN_FIELDS
                .iter()
                .chain(&NEWER_FIELDS)
                .all(|field| schema["properties"]["spec"]["properties"][field].is_object())
        );
        assert_eq!(undescribed(schema, ""), [""; 0]);
    }
}
