//! The steps of docs/operating.md that keep the release installed.

use lab::{cnf::WAN_TABLE, node::Edge, tools::from_the_manual};
use serde_json::json;

use crate::{ENDLESS, FAR, all_in_sync, edit_web, goes_by, on_the_node, tables};

#[test]
fn no_packet_leaks_through_the_manuals_upgrade_rollback_backup_and_restore() {
    on_the_node(|edge| {
        let step = |words| from_the_manual("operating.md", words);
        edge.create("shop", Edge::sender("steady", ENDLESS, FAR, json!({})));
        goes_by(edge, "steady", WAN_TABLE);

        let image = edge.shell("ctr --namespace=k8s.io images list --quiet | grep localhost/sdewan-sync");
        edge.shell(&format!("ctr --namespace=k8s.io images tag {} localhost/sdewan-sync:TAG", image.trim()));
        edge.shell(&step("helm upgrade"));
        for (destinations, marked) in [(json!(FAR), "true"), (json!(null), "<none>")] {
            edit_web(edge, json!({"destinations": destinations}));
            all_in_sync(edge);
            assert_eq!(edge.shell(&step("needs-newer-crd")).split_whitespace().last(), Some(marked));
        }
        edge.shell(&step("helm rollback"));

        edge.shell(&format!("cd; {}", step("> applications.yaml")));
        let controller = "--namespace=sdewan-system deployment/sdewan-sync";
        edge.shell(&format!(
            "kubectl scale {controller} --replicas=0
            kubectl wait --namespace=sdewan-system --for=delete pods --all --timeout=60s
            sdewan-sync release --keep-rules
            kubectl delete sdewanapplications --all
            cd; {}
            kubectl scale {controller} --replicas=1",
            step("kubectl create")
        ));
        all_in_sync(edge);
        edge.admits_pods();
        goes_by(edge, "steady", WAN_TABLE);
        assert_eq!(tables(edge, "steady"), [WAN_TABLE]);
    });
}
