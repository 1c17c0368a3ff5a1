//! Leaving as the manual says, and coming back from the release's other files.

use lab::{
    cnf::WAN_TABLE,
    node::{Edge, WAIT, has_condition, released},
    tools::from_the_manual,
    until,
};
use serde_json::json;

use crate::{ENDLESS, FAR, all_in_sync, on_the_node, tables};

#[test]
fn after_the_manuals_uninstall_no_pod_waits_and_the_manifests_install_it_again() {
    on_the_node(|edge| {
        let unselected = json!({"metadata": {"labels": {"app": "other", WAIT: "true"}}});
        edge.create("shop", Edge::sender("held", ENDLESS, FAR, unselected));
        let unscheduled = json!({"spec": {"nodeSelector": {"later": "yes"}}});
        edge.create("shop", Edge::sender("unscheduled", ENDLESS, FAR, unscheduled));
        until("one waits", || {
            edge.run("kubectl", &["logs", "-n=shop", "held", "-c=sdewan-wait"]).stdout.contains("waiting")
        });

        for step in ["release --keep-rules", "helm uninstall"] {
            edge.shell(&from_the_manual("operating.md", step));
        }
        edge.patch("/api/v1/nodes/node", json!({"metadata": {"labels": {"later": "yes"}}}));
        edge.create("shop", Edge::sender("afterwards", ENDLESS, FAR, json!({})));
        for name in ["held", "unscheduled", "afterwards"] {
            edge.hears_from(name);
            until("it is ready", || {
                has_condition(&edge.get(&format!("/api/v1/namespaces/shop/pods/{name}")).unwrap(), "Ready")
            });
        }
        assert!(edge.list("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations").is_empty());
        until("no Secret is left", || edge.list("/api/v1/namespaces/sdewan-system/secrets").is_empty());

        let (dist, manifests) = (released("SHA256SUMS").with_file_name(""), released("-install.yaml"));
        edge.shell(&format!(
            "cd '{}'; sha256sum --check SHA256SUMS; kubectl apply -f '{}'",
            dist.display(),
            manifests.display()
        ));
        edge.admits_pods();
        all_in_sync(edge);
        edge.create("shop", Edge::sender("reinstalled", 50, FAR, json!({})));
        edge.hears_from("reinstalled");
        assert_eq!(tables(edge, "reinstalled"), [WAN_TABLE]);
    });
}
